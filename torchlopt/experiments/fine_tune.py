"""`torchlopt fine-tune`: meta-training that starts from the shipped weights, on one task."""

from torchlopt.experiments import meta_train


def main() -> None:
    """Run the command."""
    meta_train.main("fine_tune")
