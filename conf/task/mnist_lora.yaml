_target_: torchlopt.tasks.image_lora
data:
  _target_: torchlopt.tasks.load_mnist_5k
width: 256
rank: 2
batch_size: 128
benchmark: {role: validation, preset: held_out, steps: 2100, target: 0.152}
