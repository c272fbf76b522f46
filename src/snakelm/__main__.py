from snakelm.cli import main

main()
