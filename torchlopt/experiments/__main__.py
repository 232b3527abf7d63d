"""`python -m torchlopt.experiments`, the form of the command that `torchrun -m` needs."""

from torchlopt.experiments.cli import main

main()
