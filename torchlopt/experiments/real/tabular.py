"""Two tables of R's packages, as pydataset bundles them, and a recommender."""

import functools
import io
import tarfile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_count
from torchlopt._extras import package_folder, require
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.tables import TableData, table_data


def health_insurance() -> TableData:
    """Whether each of 22,272 married women is insured by her job (Olson 1998, from R's Ecdat)."""
    table = _r_table("Ecdat/HI")
    inputs = require("pandas").get_dummies(table.drop(columns=["whi", "wght"]), drop_first=True)
    return table_data("health_insurance", inputs.astype(float), table.whi == "yes", classes=2)


def lecture_ratings() -> TableData:
    """73,421 ratings from 1 to 5 by students of their lecturers at ETH Zurich (from R's lme4)."""
    table = _r_table("lme4/InstEval")
    pairs = table[["s", "d"]].apply(lambda column: column.factorize()[0])
    return table_data("lecture_ratings", pairs, table[["y"]].astype("float32"), standardise=False)


def _r_table(name: str) -> Any:
    """Importing pydataset would unpack all of its tables into the user's home."""
    with tarfile.open(package_folder("pydataset") / "resources.tar.gz", "r|gz") as archive:
        file = archive.extractfile(next(each for each in archive if each.name == f"resources/rdata/csv/{name}.csv"))
        assert file is not None
        return require("pandas").read_csv(io.BytesIO(file.read()), index_col=0)


class _Factorization(nn.Module):
    def __init__(self, users: int, items: int, width: int, mean: float) -> None:
        super().__init__()
        self.users, self.items, self.mean = nn.Embedding(users, width), nn.Embedding(items, width), mean
        self.user_biases, self.item_biases = nn.Embedding(users, 1), nn.Embedding(items, 1)
        for table in self.parameters():
            nn.init.normal_(table, std=0.1 if table.shape[1] > 1 else 0.0)

    def forward(self, pairs: Tensor) -> Tensor:
        user, item = pairs.unbind(1)
        match = (self.users(user) * self.items(item)).sum(1, keepdim=True)
        return self.mean + self.user_biases(user) + self.item_biases(item) + match


def matrix_factorization(data: TableData, width: int = 16, batch_size: int = 512) -> ModuleTask:
    """With biases (Koren, Bell and Volinsky 2009). Each input is a user's number and an item's."""
    check_count("width", width)
    users, items = (torch.cat([data.train[0], data.valid[0]]).amax(0) + 1).tolist()
    make = functools.partial(_Factorization, users, items, width, float(data.train[1].mean()))
    return ModuleTask(make, F.mse_loss, data.train, batch_size, valid_data=data.valid, name=f"{data.name}_factors")
