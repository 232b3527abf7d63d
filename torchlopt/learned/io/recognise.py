"""Published files name no rule and no settings. Their keys give the rule, and their shapes its sizes."""

import re
from typing import Any

from torchlopt.learned.rule import Theta
from torchlopt.learned.rules.elementwise.velo import STACK


def recognise(theta: Theta) -> tuple[str, dict[str, Any]]:
    """The rule's name, and the settings that the shapes show."""

    def has(prefix: str) -> bool:
        return any(key.startswith(prefix) for key in theta)

    def length(key: str, axis: int = -1) -> int:
        if key not in theta:
            raise ValueError(f"The weights lack {key!r}.")
        if theta[key].ndim == 0:
            raise ValueError(f"The weight {key!r} is a scalar, and must be an array.")
        return theta[key].shape[axis]

    def last_number(pattern: str) -> int:
        return max((int(match[1]) for key in theta if (match := re.match(pattern, key))), default=0)

    if has("nn/~/") or has("adafactor_decays"):
        return "adafac_mlp", {"hidden_size": length("nn/~/b0"), "hidden_layers": last_number(r"nn/~/[wb](\d{1,3})")}
    if has("mlp/~/"):
        return "mlp", {
            "hidden_size": length("mlp/~/linear_0/b"),
            "hidden_layers": last_number(r"mlp/~/linear_(\d{1,3})"),
        }
    if has("w0."):
        return "celo2", {"hidden_size": length("b0"), "hidden_layers": last_number(r"dense_[wb]\.(\d{1,3})") + 1}
    if has(STACK) and not has("rnn_params/"):
        raise ValueError("It holds only the MLP half of VeLO. Pass both halves: weights=[rnn_path, mlp_path].")
    if not has("rnn_params/"):
        raise ValueError(f"It holds no rule that torchlopt knows: its weights are {sorted(theta)[:5]}.")
    sizes = {"lstm_hidden_size": length("lstm_init_state/hidden")}
    if has("per_layer_"):
        return "nn_adam", sizes
    if has("ffmod_params/"):
        return "rnn_mlp", sizes | {
            "hidden_size": length("ffmod_params/mlp/~/linear_0/b"),
            "hidden_layer": last_number(r"ffmod_params/mlp/~/linear_(\d{1,3})"),
            "from_mlp_size": length("initial_from_mlp"),
            "from_lstm_size": length("initial_from_lstm"),
            "lstm_to_ff": length("rnn_to_ff_params/rnn_to_ff/b"),
        }
    is_celo = length("rnn_params/linear_1/w", 0) == 18
    if not has(STACK):
        raise ValueError(
            "It holds Celo-Adam, a rule that torchlopt lacks. Use Celo's own theta.state."
            if is_celo
            else "It holds only the LSTM half of VeLO. Pass both halves: weights=[rnn_path, mlp_path]."
        )
    return "celo" if is_celo else "velo", sizes | {
        "param_inits": length(f"{STACK}b0", 0),
        "ff_hidden_size": length(f"{STACK}b0"),
        "ff_hidden_layers": last_number(re.escape(STACK) + r"[wb](\d{1,3})"),
    }
