"""Image data on which a run overfits."""

from torchlopt._checks import check_count
from torchlopt.tasks import ImageData


def few_images(data: ImageData, rows: int) -> ImageData:
    """Only the first `rows` are trained on. The other splits stay whole."""
    check_count("rows", rows, maximum=len(data.train[0]))
    images, labels = data.train
    return data._replace(name=f"{data.name}_{rows}", train=(images[:rows], labels[:rows]))
