from gpuvigil.cli.main import main

main(prog_name="gpuvigil")
