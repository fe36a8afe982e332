from fairray.cli import main

main()
