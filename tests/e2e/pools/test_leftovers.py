from tests.support.tiers.fleet import kill


def test_a_killed_tiers_folder_goes_at_the_next_start_and_a_live_ones_stays(tiers, tiny, tmp_path):
    def folders():
        return set(tmp_path.iterdir())

    (tmp_path / "tandem-results").mkdir()
    alive = tiers.start("encoder", tiny, spool_dir=tmp_path, media_workers=1)
    alive.wait_until_listening()
    kept = folders()
    killed = tiers.start("encoder", tiny, spool_dir=tmp_path, media_workers=1)
    killed.wait_until_listening()
    kill(killed)
    [left] = folders() - kept

    killed.start()
    killed.wait_until_listening()
    assert kept < folders() and left not in folders()
    for tier in (alive, killed):
        tier.stop()
    assert folders() == {tmp_path / "tandem-results"}
