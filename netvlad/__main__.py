from netvlad.cli.main import main

main()
