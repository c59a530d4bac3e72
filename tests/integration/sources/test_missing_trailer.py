"""The run's warning about a file that lacks the trailer that `skipLastLines` expects."""


async def test_only_the_file_without_a_trailer_is_named(rig):
    rig.put("cut", "id,n\n1,5\n2,6\n")
    rig.put("whole", "id,n\n1,5\n2,6\nTotal,11\n")
    run = await rig.pull(format="csv", skipLastLines=1)
    [warning] = run.warnings
    assert warning.startswith(f"{rig.remote}/cut: skipLastLines left out a line")
