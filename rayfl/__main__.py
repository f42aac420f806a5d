from rayfl.cli import main

main()
