"""`ray.actor`, only for type annotations: nothing here makes an actor."""


class ActorHandle:
    pass
