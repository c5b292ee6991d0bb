"""Deployments that call each other. Each method of Front is a case."""

import asyncio
import collections

import numpy
import ray
from probes import attempt, outcome
from ray import serve
from ray.serve.handle import DeploymentHandle, DeploymentResponse, DeploymentResponseGenerator

small = serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=16)


class Declined(ValueError):
    def __init__(self, reason):
        super().__init__(reason)
        self.reason = reason


@small
class Adder:
    def __init__(self, amount):
        self.amount, self.events = amount, collections.defaultdict(asyncio.Event)

    def __call__(self, value, times=1):
        return value + self.amount * times

    def _hidden(self):
        return "reached"

    def name(self):
        return serve.get_replica_context().deployment

    def identity(self):
        return id(self)

    def decline(self):
        raise Declined("not today")

    def is_writable(self, array):
        return array.flags.writeable

    def model_id(self):
        return serve.get_multiplexed_model_id()

    async def through(self, handle, method, *args):
        return await getattr(handle, method).remote(*args)

    def count(self, limit):
        yield from range(limit)

    async def count_and_fail(self):
        yield 0
        raise Declined("midway")

    async def hang(self, tag):
        self.events[f"{tag} began"].set()
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            self.events[f"{tag} was cancelled"].set()
            raise

    async def until(self, event):
        await asyncio.wait_for(self.events[event].wait(), 10)
        return event


class Model:
    def __init__(self, name, log):
        self.name, self.log = name, log
        log.append(f"load {name}")

    def __del__(self):
        if f"drop {self.name}" not in self.log:
            self.log.append(f"drop {self.name}")


@small
class Worker:
    def __init__(self):
        self.log = []

    @serve.batch(max_batch_size=3, batch_wait_timeout_s=10)
    async def scale(self, values, *, by):
        return tuple(
            [value * factor, len(values)] for value, factor in zip(values, by, strict=True)
        )

    @serve.batch
    async def defaults(self, values):
        return numpy.array(values) + 1

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=10)
    async def faulty(self, faults):
        if "raise" in faults:
            raise Declined("the whole batch")
        return faults[1:]

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=10)
    async def spell(self, words):
        for at in range(max(map(len, words))):
            yield [word[at] if at < len(word) else StopIteration for word in words]

    async def letters(self, word):
        return [letter async for letter in self.spell(word)]

    @serve.batch(max_batch_size=8, batch_wait_timeout_s=10)
    async def sized(self, values):
        return [len(values)] * len(values)

    @serve.batch(
        max_batch_size=5, batch_wait_timeout_s=10, batch_size_fn=lambda words: len("".join(words))
    )
    async def by_length(self, words):
        return [len(words)] * len(words)

    async def retune(self, size, wait_s):
        self.sized.set_max_batch_size(size)
        self.sized.set_batch_wait_timeout_s(wait_s)

    @serve.multiplexed(max_num_models_per_replica=2)
    async def model(self, name):
        return Model(name, self.log)

    async def predict(self):
        return (await self.model(serve.get_multiplexed_model_id())).name

    def history(self):
        return self.log


async def collect(stream):
    items = []

    async def drain():
        async for item in stream:
            items.append(item)

    return [await outcome(drain), items]


@small
class Front:
    def __init__(self, adders, again, *, worker):
        self.one, (self.ten,) = adders["one"], adders["others"]
        self.again, self.worker = again, worker

    async def __call__(self, request):
        self.request = request
        return [await outcome(getattr(self, request.query_params["ask"]))]

    def all(self, responses):
        return asyncio.gather(*(outcome(lambda each=each: each) for each in responses))

    async def types(self):
        response, stream = self.one.remote(0), self.one.options(stream=True).count.remote(1)
        await response, await collect(stream)
        return [
            isinstance(self.one, DeploymentHandle),
            isinstance(response, DeploymentResponse),
            isinstance(stream, DeploymentResponseGenerator),
            [self.worker.deployment_name, self.worker.app_name],
        ]

    async def calls(self):
        by_option = self.one.options(method_name="_hidden")
        return await asyncio.gather(
            self.one.remote(1),
            self.ten.remote(1, times=2),
            self.one._hidden.remote(),
            by_option.remote(),
        )

    async def duplicate_names(self):
        return sorted([await self.one.name.remote(), await self.ten.name.remote()])

    async def bound_twice(self):
        return await self.one.identity.remote() == await self.again.identity.remote()

    async def awaited_twice(self):
        response = self.one.remote(1)
        return [await response, await response]

    async def response_as_argument(self):
        return await self.ten.remote(self.one.remote(1), times=self.one.remote(1))

    async def failed_response_as_argument(self):
        return await self.ten.remote(self.one.decline.remote())

    async def nested_response(self):
        return "raised" in await outcome(self.one.remote, [self.one.remote(1)])

    async def reference_as_argument(self):
        return await self.one.remote(ray.put(4))

    async def handle_as_argument(self):
        return await self.one.through.remote(self.ten, "__call__", 5)

    async def request_as_argument(self):
        return "raised" in await outcome(self.one.remote, self.request)

    async def arrays(self):
        array = numpy.ones((300, 1000), dtype="float32")
        result = await self.one.remote(array)
        sent = await self.one.is_writable.remote(array)
        return [str(result.dtype), result.shape, float(result.sum()), sent, result.flags.writeable]

    async def error(self):
        return await self.one.decline.remote()

    async def error_details(self):
        try:
            await self.one.decline.remote()
        except Declined as error:
            text = str(error)
            return [error.reason, "not today" in text, "in decline" in text, repr(error.cause)]

    async def error_two_deep(self):
        return await self.one.through.remote(self.ten, "decline")

    async def unknown_method(self):
        return await self.one.absent.remote()

    async def wrong_arguments(self):
        return await self.one.remote()

    def called_directly(self):
        return "raised" in attempt(self.one.name)

    def result_on_the_loop(self):
        return self.one.remote(1).result()

    async def result_on_a_thread(self):
        return await asyncio.to_thread(lambda: self.one.remote(1).result(timeout_s=10))

    async def result_times_out(self):
        response = self.one.hang.remote("slow")
        result = await asyncio.to_thread(attempt, response.result, timeout_s=0.1)
        response.cancel()
        return "TimeoutError" in result["raised"]

    async def cancel(self):
        response = self.one.hang.remote("call")
        await self.one.until.remote("call began")
        response.cancel()
        return [await self.one.until.remote("call was cancelled"), await outcome(lambda: response)]

    async def stream(self):
        return await collect(self.one.options(stream=True).count.remote(3))

    async def stream_on_a_thread(self):
        return await asyncio.to_thread(lambda: list(self.one.count.options(stream=True).remote(2)))

    async def stream_fails(self):
        return await collect(self.one.options(stream=True).count_and_fail.remote())

    async def generator_without_stream(self):
        return await self.one.count.remote(3)

    async def stream_without_generator(self):
        return await collect(self.one.options(stream=True).remote(1))

    async def batch(self):
        return await self.all(self.worker.scale.remote(n, by=n) for n in range(3))

    async def batch_of_one(self):
        return await self.worker.defaults.remote(1)

    async def batch_raises(self):
        return await self.all(map(self.worker.faulty.remote, ["raise", "innocent"]))

    async def batch_of_wrong_length(self):
        return await self.all(map(self.worker.faulty.remote, ["short", "short"]))

    async def batch_generator(self):
        return await self.all(map(self.worker.letters.remote, ["a", "xyz"]))

    async def batch_retuned(self):
        await self.worker.retune.remote(2, 9)
        return await self.all(map(self.worker.sized.remote, range(4)))

    async def batch_size_function(self):
        return await self.all(map(self.worker.by_length.remote, ["ab", "cde"]))

    async def multiplexed(self):
        handles = [self.worker.options(multiplexed_model_id=name) for name in "abac"]
        names = [await handle.predict.remote() for handle in handles]
        return [names, await self.worker.history.remote()]

    async def model_id(self):
        return [serve.get_multiplexed_model_id(), await self.one.model_id.remote()]

    async def own_deployment_by_name(self):
        return await serve.get_deployment_handle("Worker").defaults.remote(2)

    async def other_app(self):
        shop = serve.get_deployment_handle("Shop", app_name="shop")
        return [await shop.home.remote(), await serve.get_app_handle("life").order.remote() != []]

    def absent_app(self):
        return serve.get_app_handle("absent")

    def status(self):
        return sorted(serve.status().applications)


one = Adder.bind(1)
app = Front.bind({"one": one, "others": [Adder.bind(10)]}, one, worker=Worker.bind())
