from stoker_cli.main import main

main()
