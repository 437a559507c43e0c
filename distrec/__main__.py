from distrec.cli.main import main

main()
