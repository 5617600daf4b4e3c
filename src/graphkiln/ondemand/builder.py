"""From a case to a model, by way of the cache."""

import json
import threading

from graphkiln.backends.cpu.cache import key_of
from graphkiln.errors import UndecidedError
from graphkiln.ondemand.cache import ModelCache, code_digest, options_digest
from graphkiln.ondemand.cases import Case
from graphkiln.ondemand.interface import Interface
from graphkiln.ondemand.source import Source
from graphkiln.options import Options
from graphkiln.runtime import Model


class Builder:
    """Caches the interface and the refusals too, since finding either means importing the model."""

    def __init__(self, model: object, options: Options) -> None:
        self._source, self._options = Source(model), options
        self._cache = ModelCache.default()
        self._compiling = threading.Lock()
        self.interface = self._interface(key_of("interface", code_digest(), self._source.digest))
        self._external = self._source.digest_beside(self.interface.external_files)
        self._key = key_of(
            code_digest(), options_digest(options), self._source.digest, *self._external
        )

    def build(self, case: Case) -> Model:
        key = key_of(self._key, repr(case))
        # Threads that want the same case wait here, and then find it in the cache.
        with self._compiling:
            if self._options.dump_dir is None and (model := self._cache.load(key, self._options)):
                return model
            if refusal := self._cache.get(key_of("refusal", key)):
                raise UndecidedError(*json.loads(refusal))
            try:
                model = self._compile(case)
            except UndecidedError as error:
                parts = [str(error), sorted(error.sizes), sorted(error.values)]
                self._cache.note(key_of("refusal", key), json.dumps(parts).encode())
                raise
            self._cache.store(key, model)
            # Mapped from the file, the weights are shared with other processes.
            return self._cache.load(key, self._options) or model

    def _interface(self, key: str) -> Interface:
        if stored := self._cache.get(key):
            return Interface.from_bytes(stored)
        from graphkiln.ondemand.protos import interface_of

        interface = interface_of(self._source)
        self._cache.note(key, interface.to_bytes())
        return interface

    def _compile(self, case: Case) -> Model:
        from graphkiln.compiler import compile_model
        from graphkiln.ondemand.protos import specialised

        located, shapes = specialised(self._source, case)
        model = compile_model(located, shapes=shapes, options=self._options)
        if self._source.digest_beside(self.interface.external_files) != self._external:
            raise self._source.changed()
        return model
