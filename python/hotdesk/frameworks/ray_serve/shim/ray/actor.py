"""Only for annotations: nothing here makes an actor."""


class ActorHandle:
    pass
