from sapwood.cli.main import main

main()
