from deployments.cluster.directory import ShardName
from deployments.observability.roster import Roster


def test_a_silent_shard_is_starting_until_that_very_actor_has_been_seen_serving():
    roster, name = Roster(), ShardName("tiny", "r", 0, 0)
    assert roster.is_starting(name, "actor")
    roster.note_serving(name, "actor")
    roster.forget_all_but("another model", set())
    assert not roster.is_starting(name, "actor") and roster.is_starting(name, "its replacement")
    roster.forget_all_but("tiny", set())
    assert roster.is_starting(name, "actor")
