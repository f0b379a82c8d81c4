"""What the workspace's rules and walks need of a glob, beyond what a shell's glob does."""

from perdure.toolsets.workspace.globs import Glob, escape


def test_a_final_double_star_covers_the_path_itself():
    """A deny rule for `.env` is matched as `.env/**`, since it may name a file or a folder."""
    assert Glob(".env/**").matches([".env"])


def test_a_folders_name_can_be_escaped_whatever_it_holds():
    for name in ("{a,b}", "[id]", "a\\b", "*"):
        glob = Glob(f"{escape(name)}/*")
        assert glob.matches([name, "x"]) and not glob.matches(["a", "x"])


def test_a_walk_can_tell_which_folders_to_enter():
    glob = Glob("{src,lib}/*/test_*.py")
    assert glob.may_match_under(["src"]) and glob.may_match_under(["lib", "any"])
    assert not glob.may_match_under(["docs"]) and not glob.may_match_under(["src", "any", "deep"])
