"""A loop without a Trainer. With Fabric it is the same, with `fabric.backward(loss)`."""

from toy import Classifier, batches

from lightning_prof import SimpleProfiler

model = Classifier()
optimizer = model.configure_optimizers()
with SimpleProfiler() as profiler:
    for index, batch in enumerate(profiler.iterate(batches())):
        optimizer.zero_grad()
        model.training_step(batch, index).backward()
        optimizer.step()
