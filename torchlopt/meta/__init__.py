"""Meta-training: fitting a rule's weights so that the problems it trains reach a low loss."""

from torchlopt.meta.checkpoint import OptCheckpoint, load_checkpoint, save_checkpoint
from torchlopt.meta.estimators.backprop import FullGrad, TruncatedGrad
from torchlopt.meta.estimators.base import GradientEstimator
from torchlopt.meta.estimators.full_es import FullES
from torchlopt.meta.estimators.online_es import ESSingle, NoiseReuseES, TruncatedES, TruncatedPES
from torchlopt.meta.evaluation import evaluate
from torchlopt.meta.learner import GradientLearner, MetaInitializer
from torchlopt.meta.metrics import merge_metrics
from torchlopt.meta.records import (
    AggregatedGradient,
    GradientEstimatorOut,
    GradientEstimatorState,
    GradientLearnerState,
    OuterState,
    SingleMachineState,
    TruncatedUnrollOut,
    UnrollInfo,
    WorkerComputeOut,
    WorkerWeights,
)
from torchlopt.meta.runner import DistributedGradientLearner, SingleMachineGradientLearner
from torchlopt.meta.unroll.lopt_step import VectorizedLOptTruncatedStep
from torchlopt.meta.unroll.schedules import (
    ConstantTruncationSchedule,
    LogUniformLengthSchedule,
    NeverEndingTruncationSchedule,
    TruncationSchedule,
    TruncationState,
)
from torchlopt.meta.unroll.truncated_step import TruncatedStep, VectorizedTruncatedStep
from torchlopt.meta.worker import gradient_worker_compute

__all__ = [
    "AggregatedGradient",
    "ConstantTruncationSchedule",
    "DistributedGradientLearner",
    "ESSingle",
    "FullES",
    "FullGrad",
    "GradientEstimator",
    "GradientEstimatorOut",
    "GradientEstimatorState",
    "GradientLearner",
    "GradientLearnerState",
    "LogUniformLengthSchedule",
    "MetaInitializer",
    "NeverEndingTruncationSchedule",
    "NoiseReuseES",
    "OptCheckpoint",
    "OuterState",
    "SingleMachineGradientLearner",
    "SingleMachineState",
    "TruncatedES",
    "TruncatedGrad",
    "TruncatedPES",
    "TruncatedStep",
    "TruncatedUnrollOut",
    "TruncationSchedule",
    "TruncationState",
    "UnrollInfo",
    "VectorizedLOptTruncatedStep",
    "VectorizedTruncatedStep",
    "WorkerComputeOut",
    "WorkerWeights",
    "evaluate",
    "gradient_worker_compute",
    "load_checkpoint",
    "merge_metrics",
    "save_checkpoint",
]
