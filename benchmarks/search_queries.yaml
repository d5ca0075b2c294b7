# Model-labelled queries over the real servers of the tests. Each names the tools that answer it, as SERVER__TOOL.
# Those servers are all in English and have no camelCase names, so `tools` makes up a server `office` for the rest.
tools:
  createPullRequest: Opens a pull request on GitHub
  listIAMRoles: ""
  getHTTPStatus: ""
  sendSMS: ""
  refundOrder: Returns the money of a purchase to the customer
  turn_on: Turns a light on
  turn_off: Turns a light off
  rechnung_erstellen: Erstellt eine Rechnung für einen Kunden
  urlaubBeantragen: Beantragt Urlaub für die gewählten Tage
  reserver_salle: Réserve une salle de réunion
  previsions: Donne la météo d'une ville pour la semaine
  buscar_pedido: Busca los pedidos de un cliente por su número
  pismo: Отправляет письмо сотруднику
  kurs: Показывает курс валюты на сегодня
  tianqi: 查询城市的天气预报
  fanyi: 把文本翻译成另一种语言
  yotei: カレンダーに予定を追加します
  taekbae: 택배 배송 상태를 조회합니다
queries:
  keywords:
    read file: [files__read_text_file, files__read_file]
    rename folder: [files__move_file]
    mkdir: [files__create_directory]
    file size permissions: [files__get_file_info]
    glob pattern: [files__search_files]
    commit history: [git__git_log]
    stage files: [git__git_add]
    unstage: [git__git_reset]
    switch branch: [git__git_checkout]
    new branch: [git__git_create_branch]
    screenshot: [browser__browser_take_screenshot]
    open url: [browser__browser_navigate]
    dropdown: [browser__browser_select_option]
    console errors: [browser__browser_console_messages]
    timezone conversion: [time__convert_time]
    environment variables: [everything__get-env]
    add numbers: [everything__get-sum]
    compress: [everything__gzip-file-as-resource]
    deleting relation: [memory__delete_relations]
    query knowledge graph: [memory__search_nodes]
  sentences:
    What time is it in Tokyo right now?: [time__get_current_time]
    If it is 9am in London, when is that for my colleague in Sydney?: [time__convert_time]
    Save these notes to disk as todo.md: [files__write_file]
    What is inside the downloads folder?: [files__list_directory, files__list_directory_with_sizes, files__directory_tree]
    Fix the typo on one line of config.py: [files__edit_file]
    Which documents take up the most space?: [files__list_directory_with_sizes]
    When was report.pdf last modified?: [files__get_file_info]
    Where are all the Python files in this project?: [files__search_files]
    Let me see the picture logo.png: [files__read_media_file]
    Who changed the code last week?: [git__git_log]
    What have I modified since my last commit?: [git__git_status, git__git_diff_unstaged, git__git_diff]
    Compare my feature work with main: [git__git_diff]
    Check in my work with a message: [git__git_commit]
    Go to the company's website: [browser__browser_navigate]
    Hit the submit button: [browser__browser_click]
    Enter my name and address in the signup page: [browser__browser_fill_form, browser__browser_type]
    Dismiss the alert popup: [browser__browser_handle_dialog]
    See how the site looks on a phone-sized screen: [browser__browser_resize]
    Which API calls did the page make?: [browser__browser_network_requests]
    Attach my CV to the application: [browser__browser_file_upload]
    Pause until the spinner is gone: [browser__browser_wait_for]
    Preview the site in dark mode: [browser__browser_emulate_media]
    Remember that Ann likes tea: [memory__add_observations, memory__create_entities]
    Note that Ann is linked to Acme as an employee: [memory__create_relations]
    Forget everything about Bob: [memory__delete_entities, memory__delete_observations]
    Reason through a hard puzzle step by step: [thinking__sequentialthinking]
    How much is 17 plus 25?: [everything__get-sum]
    Reimburse the buyer: [office__refundOrder]
    Text the courier's mobile phone: [office__sendSMS]
    Switch off the lamp in the kitchen: [office__turn_off]
  names:
    readTextFile: [files__read_text_file]
    git_diff: [git__git_diff]
    get_sum: [everything__get-sum]
    mcp__time__convert_time: [time__convert_time]
    navigateBack: [browser__browser_navigate_back]
    create_pull_request: [office__createPullRequest]
    github pr: [office__createPullRequest]
    iam role: [office__listIAMRoles]
    http status: [office__getHTTPStatus]
    send an sms: [office__sendSMS]
    sequential thinking: [thinking__sequentialthinking]
    light off: [office__turn_off]
  other languages:
    Rechnung schreiben: [office__rechnung_erstellen]
    Ich möchte Urlaub nehmen: [office__urlaubBeantragen]
    reserver une salle de reunion: [office__reserver_salle]
    meteo à Paris: [office__previsions]
    ¿Dónde está mi pedido?: [office__buscar_pedido]
    отправить письмо: [office__pismo]
    Курс доллара: [office__kurs]
    北京明天的天气: [office__tianqi]
    翻译这句话: [office__fanyi]
    予定を入れる: [office__yotei]
    배송 조회: [office__taekbae]
    택배 상태: [office__taekbae]
nonsense: [asdfghjkl, qwzx vbnm, xyzzy plugh, zzzzzz, "???", "8472615", flurble gronk, jkhsdf oiuwer mnbxcv, 🦄🦄,
  ыфвапролд, lorem ipsum dolor, purple elephant banana, the of and]
