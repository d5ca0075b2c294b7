"""The entry point."""

from toolq_cli import garbage


def main() -> None:
    garbage.collect_rarely()
    from toolq_cli.main import run

    run()


if __name__ == "__main__":
    main()
