# Needs the extra 'baselines'. It finds its own rate, so a sweep leaves lr alone.
_target_: prodigyopt.Prodigy
lr: 1.0
weight_decay: 0.01
# As its authors advise for runs with a warm-up.
safeguard_warmup: true
schedule: cosine
tune: false
