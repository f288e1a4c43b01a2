"""All ranks fill one latent and embedding cache, and then train from it."""

from unittest import mock

from loaders.running import groups
from tests.encoders import Model, cache_of, make
from tests.jobs import Job

job = Job()
model = Model()


def with_the_others(meeting, pieces, work, take_pieces=groups._take_pieces):
    """Has no rank begin a piece until each has taken one."""

    def waiting_work(share):
        job.once_all_have_a_piece(f"stage-{taking.call_count}")
        return work(share)

    take_pieces(meeting, pieces, waiting_work)


loader = make(job.data, cache_of(job.out / "cache", model))
with mock.patch.object(groups, "_take_pieces", side_effect=with_the_others) as taking:
    made = loader.prepare().made
calls = len(model.pictures + model.captions)
list(loader)
job.write("prepared.json", job.gather([[made, len(model.pictures + model.captions) - calls]]))
job.finish()
