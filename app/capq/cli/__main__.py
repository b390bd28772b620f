from capq.cli import main

main(prog_name="capq")
