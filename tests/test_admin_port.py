"""Whom the admin port answers."""

from harness import request


def statuses(server, hosts):
    return {request(server.admin_port, "GET", "/status", None, {"Host": h}).status for h in hosts}


def test_on_loopback_only_a_host_that_names_this_machine_is_answered(puppet):
    server = puppet.serve()
    assert statuses(server, ["localhost", "LocalHost:9", "127.0.0.1:1", "[::1]:8265"]) == {200}
    foreign = ["rebound.test", "localhost.rebound.test", "127.0.0.1.rebound.test:8265", "192.0.2.1"]
    assert statuses(server, [*foreign, "[", "[::2]", "", "127.0.0.1" + "0" * 99]) == {403}


def test_an_admin_port_that_was_opened_to_others_answers_to_any_name(puppet):
    server = puppet.serve("--admin-host", "0.0.0.0")
    assert statuses(server, ["models.test:8265"]) == {200}
