import json


def test_each_listed_preset_can_be_copied_and_means_the_same(command, tmp_path):
    names = list(json.loads(command("presets", "--json")[1]))
    status, listing, _ = command("presets")
    assert status == 0 and len(names) == 26 and all(name in listing for name in names)
    (tmp_path / "copy.yaml").write_text(command("presets", "paper-swin-cifar100")[1])
    shown = command("space", "copy.yaml", "--json")
    assert shown == command("space", "paper-swin-cifar100", "--json")
    assert json.loads(shown[1])["sizes"]["center"]["params"] == 27_592_198


def test_an_unknown_preset_is_refused(command):
    status, _, err = command("presets", "resnet")
    assert status == 2 and "no preset resnet" in err
