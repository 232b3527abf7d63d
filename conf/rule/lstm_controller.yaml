_target_: torchlopt.learned.LSTMController
hidden_size: 128
