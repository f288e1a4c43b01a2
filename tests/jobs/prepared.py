"""All ranks fill one latent and embedding cache, and then train from it."""

from tests.encoders import Model, cache_of, make
from tests.jobs import Job

job, model = Job(), Model()
loader = make(job.data, cache_of(job.out / "cache", model))
made = loader.prepare().made
calls = len(model.pictures + model.captions)
list(loader)
job.write("prepared.json", job.gather([[made, len(model.pictures + model.captions) - calls]]))
job.finish()
