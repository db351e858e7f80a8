from mtlspeech.corpora.corpus import Utterance
from mtlspeech.corpora.splits import find_canonical_speakers, find_connected_components


def test_components_are_in_order_of_first_occurrence():
    members = [("z", 1), ("b", 2), ("a", 3), ("c", 3), ("d", 3), ("c", 1)]
    assert find_connected_components(members) == [{"z", "a", "c", "d"}, {"b"}]


def test_retargeted_symlink_merges_speakers(tmp_path):
    for name in ("ann", "bo"):
        (tmp_path / name).write_text(name)
    (link := tmp_path / "link").symlink_to("bo")
    utterances = [Utterance("c", "1", tmp_path / "ann", "ann"), Utterance("c", "2", link, "bo")]
    assert len(set(find_canonical_speakers(utterances).values())) == 2
    link.unlink()
    link.symlink_to("ann")
    assert len(set(find_canonical_speakers(utterances).values())) == 1
