"""Two ranks, each with half of every batch, equal one process."""

import re
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT, assert_same
from tests.hosts import ranks
from tests.hosts.problem import STEPS, assert_matches, fitted_product, make_model, rows_of, train
from tests.kfac.forms import close
from torchlopt import Helm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *launch, "-m", ranks.__name__, folder], cwd=ROOT, timeout=900, check=False)
    return lambda case: [torch.load(folder / f"{ranks.label(case)}.{rank}") for rank in range(2)]


@pytest.mark.parametrize("case", ranks.MATCHING | ranks.HOSTED, ids=ranks.label)
def test_the_ranks_agree_and_give_the_result_of_one_process(outcomes, case):
    first, second = outcomes(case)
    assert_same(first, second)
    assert_matches(first, (ranks.MATCHING | ranks.HOSTED)[case])


def test_the_stateless_kfac_gives_the_result_of_one_process(outcomes):
    close(outcomes((ranks.stateless_kfac,)), [ranks.stateless_kfac(None, list(map(rows_of, range(STEPS))))] * 2)


def test_a_curvature_that_is_fitted_on_both_is_that_of_all_the_data(outcomes):
    close(outcomes((ranks.fitted,)), [fitted_product([rows_of(0), rows_of(1)])] * 2, 1e-8)


def test_sparse_windows_give_the_result_of_one_process(outcomes):
    close(outcomes((ranks.sparse_windows,)), [ranks.sparse_windows(None, 1)] * 2)


@pytest.mark.parametrize("case", ranks.AVERAGED, ids=ranks.label)
def test_use_helm_on_shards_validates_resumes_and_leaves_the_average_of_one_process(outcomes, case):
    optimizer = Helm(model := make_model(), STEPS, average=True)
    train(model, optimizer, map(rows_of, range(STEPS)))
    with optimizer.averaged():
        close(outcomes(case), [list(model.parameters())] * 2, 1e-8)


def test_a_layer_that_runs_on_one_rank_keeps_the_ranks_equal(outcomes):
    assert_same(*outcomes((ranks.kfac_with_a_layer_on_one_rank,)))


@pytest.mark.parametrize("case", ranks.REFUSED, ids=ranks.label)
def test_what_cannot_work_is_refused_with_the_alternative(outcomes, case):
    assert any(re.search(ranks.REFUSED[case], str(outcome)) for outcome in outcomes(case))
