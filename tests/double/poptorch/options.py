import copy
import enum
import os


class CommGroupType(enum.IntEnum):
    All = 0
    Consecutive = 1


class _Values:
    def __init__(self, **values):
        self._frozen = False
        vars(self).update(values)

    def _set(self, kind, **values):
        if self._frozen:
            raise AttributeError("Can't modify frozen Options")
        assert all(isinstance(value, kind) for value in values.values()), f"Unexpected type in {values}"
        vars(self).update(values)
        return self

    def exists(self, name):
        return name in vars(self)


class _Training(_Values):
    def gradientAccumulation(self, count):
        return self._set(int, gradient_accumulation=count)


class _Distributed(_Values):
    def configureProcessId(self, process_id, count):
        return self._set(int, processId=process_id, numProcesses=count)

    def disable(self):
        return self.configureProcessId(0, 1)


class Options(_Values):
    def __init__(self):
        super().__init__(device_iterations=1, replication_factor=1, input_group_size=1)
        self.Training = _Training(gradient_accumulation=1)
        self.Distributed = _Distributed(
            processId=int(os.environ.get("OMPI_COMM_WORLD_RANK", 0)),
            numProcesses=int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)),
        )
        self._Popart = _Values(options={})

    def __call__(self):
        raise NotImplementedError

    def deviceIterations(self, count):
        return self._set(int, device_iterations=count)

    def replicationFactor(self, count):
        return self._set(int, replication_factor=count)

    def inputReplicaGrouping(self, size, group_type):
        if self.replication_factor % size:
            raise ValueError("the group size must divide the replication factor")
        return self._set(int, input_group_size=size)

    def randomSeed(self, seed):
        return self._set(int, random_seed=seed)

    def enableSyntheticData(self, enabled):
        self._Popart._set(dict, options={"syntheticDataMode": 2 if enabled else 0})
        return self

    def clone(self):
        twin = copy.deepcopy(self)
        twin._freeze(False)
        return twin

    def _freeze(self, frozen=True):
        for group in (self, self.Training, self.Distributed, self._Popart):
            group._frozen = frozen
