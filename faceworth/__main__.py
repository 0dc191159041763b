from faceworth.cli import run_program

run_program()
