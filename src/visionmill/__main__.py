from visionmill._cli.main import main

main()
