# The one task of fine-tune. Other seeds of it choose the best weights.
train:
  task: ${task}
held_out:
  task: ${task}
