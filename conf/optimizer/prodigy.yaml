# Needs the extra 'baselines'. It finds its own rate, so a sweep leaves lr alone.
_target_: prodigyopt.Prodigy
lr: 1.0
betas:
  - ${oc.select:task.benchmark.beta1,0.9}
  - ${oc.select:task.benchmark.beta2,0.999}
weight_decay: ${oc.select:task.benchmark.weight_decay,0.01}
# false spares biases and gains.
decay_vectors: ${oc.select:task.benchmark.decay_vectors,true}
# As its authors advise for runs with a warm-up.
safeguard_warmup: true
schedule: ${oc.select:task.benchmark.schedule,cosine}
tune: [weight_decay, schedule]
