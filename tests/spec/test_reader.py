import pytest

from ngvmc_cli.errors import InputError
from ngvmc_cli.spec.reader import dump_input, parse_input, parse_value, read_input
from tests.inputs import CASES_DIRECTORY, EXAMPLES_DIRECTORY, make_heisenberg_spec

INPUT_TEXT = """
[lattice]
kind = "square"
size = [6, 6]

[model]
kind = "heisenberg"
j2 = 0.5

[mean_field]
ansatz = "z2"

[mean_field.pairing.delta1]
value = 2

[correlator.rbm]
hidden = 4
symmetry = "full"
"""


@pytest.mark.parametrize(
    "path", sorted([*EXAMPLES_DIRECTORY.glob("*.toml"), *CASES_DIRECTORY.glob("*.toml")]), ids=lambda path: path.stem
)
def test_dump_input_round_trips(path):
    spec = read_input(path)
    assert parse_input(dump_input(spec)) == spec


def test_escaped_strings_and_stages_round_trip():
    overrides = ['job.setup=["a \\"b\\" $(c)\\nd"]', "optimize.stage=[{steps=3, frozen=['rbm']}]"]
    spec = parse_input(INPUT_TEXT, [*overrides, "mean_field.field.Δ={value=1}"])
    assert parse_input(dump_input(spec)) == spec


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + INPUT_TEXT,
        INPUT_TEXT.replace("\n", "\r\n"),
        INPUT_TEXT.replace("\n", "\r"),
        INPUT_TEXT.replace(" ", "\xa0"),
        INPUT_TEXT.upper(),
        INPUT_TEXT.replace("[6, 6]", "[6.0, 6.0]").replace("= 2", "= 2.0"),
        INPUT_TEXT.replace("0.5", '"1/2"').replace("hidden = 4", 'hidden = "4"'),
        INPUT_TEXT.replace("mean_field", "mean-field"),
    ],
    ids=["bom", "crlf", "cr", "no-break spaces", "upper case", "floats", "quoted numbers", "hyphens"],
)
def test_equivalent_encodings_and_spellings_parse_equal(text, tmp_path):
    (tmp_path / "input.toml").write_bytes(text.encode())
    assert read_input(tmp_path / "input.toml") == parse_input(INPUT_TEXT)


def test_a_table_overrides_keys_of_the_preset_and_a_new_name_adds_a_coupling():
    pairing = parse_input(
        INPUT_TEXT, ["mean_field.pairing.Extra={value=0.1, bonds=[{vector=[0,0]}]}"]
    ).mean_field.pairing
    assert {name: table.value for name, table in pairing.items()} == {"delta1": 2, "delta5": 0.44, "Extra": 0.1}
    assert [bond.factor for bond in pairing["delta1"].bonds] == [1, -1]


def test_set_applies_to_presets_list_entries_and_new_tables():
    overrides = [
        "mean_field.pairing.delta5.bonds.1.factor=1",
        "correlator.jastrow={}",
        "lattice.size=[8,8]",
        "MODEL.J2=0.4",
    ]
    spec = parse_input(INPUT_TEXT, overrides)
    assert spec.mean_field.pairing["delta5"].bonds[1].factor == 1
    assert spec.correlator.jastrow.values == ()
    assert spec.model.shells == {1: 1, 2: 0.4}
    assert spec.mean_field.boundary == ("antiperiodic", "antiperiodic")
    assert parse_input(INPUT_TEXT).mean_field.pairing["delta5"].bonds[1].factor == -1


def test_unset_removes_keys_of_the_file_and_of_the_preset():
    spec = parse_input(INPUT_TEXT, removed_keys=["correlator.rbm", "mean_field.pairing.delta1", "mean_field.boundary"])
    assert (spec.correlator.rbm, spec.mean_field.boundary, list(spec.mean_field.pairing)) == (None, None, ["delta5"])
    assert parse_input(dump_input(spec)) == spec


@pytest.mark.parametrize(
    ("overrides", "reference"),
    [
        (["model.j2=0.5", "sampling.seed=2"], -0.5),
        (["model.j2=0.4"], None),
        (["lattice.size=[4,4]"], None),
        (["model.j2=0.4", "model.exact_energy=-0.53"], -0.53),
    ],
)
def test_exact_energy_is_removed_when_the_system_changes(overrides, reference):
    assert (
        parse_input(INPUT_TEXT.replace("j2 = 0.5", "j2 = 0.5\nexact_energy = -0.5"), overrides).model.exact_energy
        == reference
    )


def test_unset_is_applied_before_set():
    table = parse_input(INPUT_TEXT, ["mean_field.ansatz=classical"], ["mean_field"]).mean_field
    assert list(table.parameters) == ["h"]


@pytest.mark.parametrize(
    ("text", "value"),
    [("3", 3), ("z2", "z2"), ("4pi/3", "4pi/3"), ("[6, 6]", [6, 6]), ("[pi,0]", ["pi", 0]), ("1\nb = 2", "1\nb = 2")],
)
def test_parse_value_accepts_toml_and_unquoted_strings(text, value):
    assert parse_value(text) == value


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("correlator.rbm.hiden=2", "unknown key; the nearest valid one is correlator.rbm.hidden"),
        ("mean_field.ansats=z2", "nearest valid one is mean_field.ansatz"),
        ("samplng.seed=2", "nearest valid one is sampling"),
        ("model.seed=2", "did you mean sampling.seed"),
        ("model.j0=2", "model.j0: unknown key"),
        ("model.j101=2", "j1 to j100"),
        ("model.j2=true", "model.j2: must be a number, not true"),
        ("model.j2=nan", "model.j2: must be finite"),
        ("model.j2=1j", "model.j2: must be real"),
        ("model.j2=0,5", "model.j2: cannot read"),
        ("sampling.samples=true", "sampling.samples: must be a number"),
        ("correlator.rbm.hidden=2.5", "correlator.rbm.hidden: must be a valid integer"),
        ("correlator.jastrow=true", "correlator.jastrow: must be a table"),
        ("model.kind=heisenburg", "did you mean heisenberg"),
        ("model.kind=xxz", "needs anisotropy"),
        ("model.anisotropy=2", 'anisotropy requires kind = "xxz"'),
        ("model={kind='ising', transverse_field=1}", "ising model takes no fermionic factor"),
        ("model.total_sz=0.5", "an even number needs an integer"),
        ("model.total_sz=19", "at most 18"),
        ("model.coupling.d={value=1, bonds=[{vector=[1,1]}]}", "give j1 too"),
        ("lattice.size=[5,5]", "25 sites cannot have Sz = 0"),
        ("lattice.size=[6]", "lattice.size: needs two entries"),
        ("lattice.size=[100000,100000]", "from 2 to 4096"),
        ("lattice.supercell=[[4,2],[-2,4]]", "only one of them"),
        ("lattice.kind=kagome", "z2 is not a preset of the kagome lattice; available presets: dirac"),
        ("lattice.size.2=6", "a list of 2"),
        ("mean_field.boundary=[open,periodic]", "needs an axis that is open"),
        ("mean_field.field.t.value=1", "two couplings are called t"),
        ("mean_field.pairing.delta2.value=1", "mean_field.pairing.delta2.bonds: is missing"),
        ("mean_field.pairing.delta1.bonds.0.sites=[0,1]", "basis sites run from 0 to 0"),
        ("mean_field.pairing.delta1.bonds.0.pattern=[[1,1],[1]]", "rows of one length"),
        ("mean_field.pairing.delta1.bonds.0.pattern=[1,-1]", "needs rows on a lattice of two dimensions"),
        ("mean_field.pairing.delta1.bonds.0.phase.a=1", r"needs a table \[mean_field.angle.a\]"),
        ("mean_field.angle.a.value=1", "no bond uses the angle a"),
        ("mean_field.field.a/b.value=1", "a name starts with a letter"),
        ("model.j2", "needs KEY=VALUE"),
    ],
)
def test_validation_error_names_key_and_cause(setting, message):
    with pytest.raises(InputError, match=message):
        parse_input(INPUT_TEXT, [setting])


def test_unset_of_missing_key_is_rejected():
    with pytest.raises(InputError, match=r"the nearest is mean_field\.pairing\.delta5"):
        parse_input(INPUT_TEXT, removed_keys=["mean_field.pairing.delta55"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (INPUT_TEXT.encode("utf-16"), "not UTF-8"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
        (INPUT_TEXT.replace("0.5", "0,5").encode(), "line 8.*\n.*j2 = 0,5"),
        (INPUT_TEXT.replace("j2 = 0.5", "j2 = 0.5\nJ2 = 0.4").encode(), "given twice"),
        (
            INPUT_TEXT.replace("pairing.delta1]", "hopping.T]\nbonds = [{vector = [1, 1]}]").encode(),
            "only in letter case",
        ),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"", "lattice: is missing"),
    ],
    ids=["utf-16", "too large", "decimal comma", "twice", "case of a name", "deep", "empty"],
)
def test_invalid_file_error_names_the_cause(content, message, tmp_path):
    (tmp_path / "input.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_input(tmp_path / "input.toml")


def test_an_open_cluster_has_no_rbm_symmetry_by_default():
    spec = make_heisenberg_spec("chain", [8], "lattice.boundary=open", "correlator.rbm.hidden=2")
    assert spec.correlator.rbm.symmetry == "none"
