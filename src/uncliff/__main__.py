from uncliff.cli.main import main

main()
