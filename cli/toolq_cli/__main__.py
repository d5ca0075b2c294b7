from toolq_cli.main import main

main()
