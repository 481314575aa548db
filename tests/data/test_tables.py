"""Labels in tables beside the images."""

import csv
import io
import json
import tempfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import s4ext
from tests.data.image_files import read_labels, touch, write

pytestmark = pytest.mark.filterwarnings("ignore::s4ext.S4Warning")
CLASSES = ["ant", "bee", "élan"] * 4
NAMES = [f"{number:03}.jpg" for number in range(12)]


def table(header, row, numbers=range(12)):
    """`row` may use n, a file's number, its name f, its class c, and that one's number k."""
    lines = [
        row.format(n=n, f=NAMES[n], c=CLASSES[n], k=n % 3, hot=("1,0,0", "0,1,0", "0,0,1")[n % 3])
        for n in numbers
    ]
    return "\n".join([header, *lines] if header else lines) + "\n"


def expected(folder, numbers=range(12), classes=CLASSES):
    return {f"{folder}{NAMES[n]}": classes[n] for n in numbers}


def images_in(root, *folders):
    touch(root, [f"{folder}/{name}" for folder in folders for name in NAMES])


PLAIN = table("image_id,label", "{f},{c}")
FORMS = {
    "plain": PLAIN,
    "no endings": table("id,breed", "{n:03},{c}"),
    "zeros lost": table("id,breed", "{n},{c}"),
    "another ending": table("Image,Class", "{n:03}.PNG,{c}"),
    "paths": table("label,path", "{c},./train_images/{f}"),
    "another machine's paths": table("file,label", r"C:\Users\me\set\{f},{c}"),
    "pandas' index": table(",id,species", "{k}{n},{n},{c}"),
    "more columns": table("width,patient,name,sex,target", "8,p{n},{f},x,{c}"),
    "number and name": table("file,class_id,class_name", "{f},{k},{c}"),
    "no header": table(None, "{f},{c}"),
    "one-hot": table("image_id,ant,bee,élan", "{f},{hot}"),
    "one-hot from NumPy": table("id,ant,bee,élan", "{f},{hot}").replace(",1", ",1.000e+00"),
    "units and a total": PLAIN.replace("\n", "\n,(name)\n", 1) + "Total,12",
    "boxes": table("filename,width,class,xmin", "{f},8,{c},1\n{f},8,{c},{n}"),
    "semicolons": "sep=;\n" + PLAIN.replace(",", ";"),
    "Excel's UTF-8": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "titles and gaps": "Insects\nSaved,today\n,,\n" + PLAIN.replace("\n", ",\n\n") + "the end",
    "quotes and spaces": table('"File Name", "Label"', ' "{f}", " {c} "'),
    "accents apart": PLAIN.replace("é", "e\u0301"),
    "sorted otherwise": table("image_id,label", "{f},{c}", range(11, -1, -1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_competitions_table_gives_the_same_labels(tmp_path, form):
    images_in(tmp_path, "train_images", "test_images")
    write(tmp_path / "train.csv", FORMS[form])
    write(tmp_path / "test.csv", table("image_id,width", "{f},8"))
    for name in ("sample_submission.csv", "sample.csv"):
        write(tmp_path / name, table("image_id,label", "test_images/{f},ant"))
    write(tmp_path / "classes.csv", "id,class\n0,ant\n1,bee\n2,élan")
    write(tmp_path / "log.csv", table("epoch,rate", "{n},{k}"))
    assert read_labels(tmp_path) == {"train": expected("train_images/")}


@pytest.mark.parametrize(
    "name", ["metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv", "labels.json"]
)
def test_each_split_folder_may_hold_its_own_table(tmp_path, name):
    truth = {}
    for shift, (split, folder) in enumerate(
        {"train": "train", "val": "valid", "test": "test"}.items()
    ):
        images_in(tmp_path, f"set/{folder}")
        classes, path = CLASSES[shift:] + CLASSES[:shift], tmp_path / "set" / folder / name
        records = [
            {"file_name": f, "text": f"a {f}", "label": c}
            for f, c in zip(NAMES, classes, strict=True)
        ]
        if name == "metadata.parquet":
            pq.write_table(pa.Table.from_pylist(records), path)
        elif name == "metadata.jsonl":
            write(path, "\n".join(map(json.dumps, records)))
        elif name == "labels.json":
            write(path, json.dumps(records, indent=2))
        elif name == "metadata.csv":
            write(path, "\n".join(map(",".join, [records[0], *(r.values() for r in records)])))
        else:
            hot = [
                [f, *(str(int(c == k)) for k in CLASSES[:3]), "0"]
                for f, c in zip(NAMES, classes, strict=True)
            ]
            write(path, "\n".join(map(", ".join, [["filename", *CLASSES[:3], "Unlabeled"], *hot])))
        truth[split] = expected(f"set/{folder}/", classes=classes)
    assert read_labels(tmp_path) == truth


@pytest.mark.parametrize("in_classes", [False, True])
@pytest.mark.parametrize("way", ["column", "flag", "names", "subset", "lists"])
def test_tables_give_the_splits(tmp_path, way, in_classes):
    paths = [
        f"images/{c * in_classes}/{f}".replace("//", "/")
        for f, c in zip(NAMES, CLASSES, strict=True)
    ]
    touch(tmp_path, paths)
    head, first, rest = "file,label", range(9), range(9, 12)
    files = {
        "column": {
            "all.csv": table(f"{head},set", "{f},{c},Train", first)
            + table("", "{f},{c},valid", rest)
        },
        "flag": {
            "all.csv": table(f"{head},is_valid", "{f},{c},False", first)
            + table("", "{f},{c},True", rest)
        },
        "names": {
            "trainLabels.csv": table(head, "{f},{c}", first),
            "val.csv": table(head, "{f},{c}", rest),
        },
        "subset": {"train.csv": table(head, "{f},{c}"), "val.csv": table(head, "{f},{c}", rest)},
        "lists": {"train.txt": table("", "{f} {c}", first), "val.txt": table("", "{f} {c}", rest)},
    }
    for name, text in files[way].items():
        write(tmp_path / name, text)
    truth = {
        split: {paths[n]: CLASSES[n] for n in own}
        for split, own in (("train", first), ("val", rest))
    }
    assert read_labels(tmp_path) == truth


def test_class_folders_for_training_go_with_a_table_for_testing(tmp_path):
    images_in(tmp_path, "Train/ant", "Train/bee", "Train/élan", "Test")
    write(tmp_path / "Test.csv", PLAIN)
    found = read_labels(tmp_path)
    assert found["test"] == expected("Test/")
    assert found["train"] == {f"Train/{c}/{f}": c for c in CLASSES[:3] for f in NAMES}


@pytest.mark.parametrize("folders", [("images_1", "images_2"), ("p01", "p02"), ("0a", "f3")])
def test_folders_that_only_store_are_no_classes(tmp_path, folders):
    paths = [f"{folders[n % 2]}/{name}" for n, name in enumerate(NAMES)]
    touch(tmp_path, paths)
    write(tmp_path / "labels.csv", PLAIN)
    assert read_labels(tmp_path) == {"train": dict(zip(paths, CLASSES, strict=True))}


@pytest.mark.parametrize(
    "text",
    [
        table("file,camera,label", "{f},{n},{k}") + "deleted.jpg,1,1",
        table("file_name,text", "{c}/{f},a photo"),
        b"\xff\x00\xfe" * 9,
    ],
)
def test_a_table_that_adds_nothing_leaves_the_class_folders(tmp_path, text):
    truth = {f"{c}/{f}": c for f, c in zip(NAMES, CLASSES, strict=True)} | {"ant/new.jpg": "ant"}
    touch(tmp_path, truth)
    write(tmp_path / "metadata.csv", text)
    assert read_labels(tmp_path) == {"train": truth}


@pytest.mark.parametrize(
    ("folders", "name", "header"),
    [
        (("day", "night"), "labels.csv", "file,label"),
        (("0", "1"), "labels.csv", "file,writer"),
        (("day", "night"), "day/labels.csv", "file,kind"),
    ],
)
def test_a_table_against_the_folders_is_refused_until_it_is_named(tmp_path, folders, name, header):
    touch(tmp_path, [f"{folders[n // 9]}/{file}" for n, file in enumerate(NAMES)])
    write(tmp_path / name, table(header, "{f},{c}", range(9 if "/" in name else 12)))
    with pytest.raises(s4ext.S4Error, match=f"{folders[0]} and {folders[1]}, or .* in .*{name}"):
        read_labels(tmp_path)
    assert list(read_labels(tmp_path / name)["train"].values())[:9] == CLASSES[:9]


@pytest.mark.parametrize("blank", ["", "NA", "nan", "-1"])
def test_numbers_are_classes_and_blanks_are_left_out(tmp_path, blank):
    images_in(tmp_path, ".")
    codes = ["90 210", "1001.0", "2.04E+03"] * 3 + ["1001", "2040", blank]
    write(tmp_path / "labels.csv", "\n".join(map(",".join, zip(NAMES, codes, strict=True))))
    with pytest.warns(s4ext.S4Warning, match=r"011\.jpg is left out"):
        found = read_labels(tmp_path)
    assert found == {"train": expected("", range(11), ["90210", "1001", "2040"] * 3 + codes[9:])}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "gone.jpg,ant", "line 14: there is no image 'gone.jpg'"),
        (PLAIN + "only_in_test.jpg,ant", "no image 'only_in_test.jpg'"),
        (PLAIN + "000.jpg,bee", "'ant' in .*line 2, and 'bee' in .*line 14"),
        (PLAIN.replace("ant", "Ant", 1), "'Ant' in .* and 'ant' in .* one class or two"),
        (PLAIN.replace("bee", "bee, wild", 1), "line 3 has more cells"),
        (PLAIN.replace("bee", '"bee', 1), "line 3: .*quote left open"),
        (PLAIN.encode("cp1252"), "line 4: .*save the table as CSV UTF-8"),
        (
            table("id,species,site", "{f},{c},{k}", range(6))
            + table("", "{f},{c},9", range(6, 12)),
            "species or site",
        ),
        (table("id,ant,bee,élan", "{f},{hot}").replace("1,0,0", "1,1,0"), "line 2: .* only one"),
        (table("id,ant,bee,élan", "{f},{hot}").replace(",1", ",#REF!", 1), "line 2: ant must be"),
        (table("id,label,notes", "{f},{c},x{n}").replace("x3", '"x'), "line 5: .*quote left open"),
        (table("id,text", "{f},a photo"), r"no labelled images.*train\.csv gave no labels"),
        (table("id,label", "{f},{k}.5"), "'0.5' is no whole number"),
        (table("id,label,split", "{f},{c},{k}"), "the split '0' is not train"),
        (table("id,label", "{f},ant"), "one class, ant"),
    ],
)
def test_wrong_tables_are_refused_with_their_place(tmp_path, text, message):
    touch(tmp_path, [*expected("train/"), "test/only_in_test.jpg"])
    write(tmp_path / "train.csv", text)
    with pytest.raises(s4ext.S4Error, match=message):
        read_labels(tmp_path)


def test_a_name_that_fits_two_images_is_refused(tmp_path):
    images_in(tmp_path, "images", "masks")
    write(tmp_path / "train.csv", PLAIN)
    with pytest.raises(s4ext.S4Error, match=r"could be .*images/000\.jpg or .*masks/000\.jpg"):
        read_labels(tmp_path)


@settings(max_examples=25)
@given(
    st.lists(
        st.from_regex(r"x[a-zé,;|\"'\t ]{0,5}y", fullmatch=True),
        min_size=3,
        max_size=3,
        unique_by=lambda name: name.split().__repr__(),
    ),
    st.sampled_from(",;\t|"),
    st.permutations(range(3)),
)
def test_whatever_pythons_csv_writes_is_read_back(names, separator, order):
    rows = [
        ["file_name", "label", "notes"],
        *([f, names[n % 3], "a,b;c"] for n, f in enumerate(NAMES)),
    ]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(
        [row[i] for i in order] for row in rows
    )
    with tempfile.TemporaryDirectory() as folder:
        images_in(Path(folder), "images")
        write(Path(folder, "labels.csv"), text.getvalue())
        classes = [" ".join(name.split()) for name in names] * 4
        assert read_labels(Path(folder)) == {"train": expected("images/", classes=classes)}


@pytest.mark.parametrize(
    ("header", "row"),
    [("id,site", "{n},{k}"), ("id,site,label", "{n},{k},"), ("id,site,label", "{n},{k},ant")],
)
@pytest.mark.parametrize("folder", ["train", "images"])
def test_a_test_table_without_true_labels_is_no_test_split(tmp_path, folder, header, row):
    images_in(tmp_path, folder, "test")
    write(tmp_path / "train.csv", table("id,site,label", "{n},{k},{c}"))
    write(tmp_path / "test.csv", table(header, row))
    assert read_labels(tmp_path) == {"train": expected(f"{folder}/")}


def test_a_few_other_pictures_do_not_make_the_tables_folder_a_class(tmp_path):
    touch(tmp_path, [*expected("leaves/"), "docs/logo.png"])
    write(tmp_path / "labels.csv", PLAIN)
    assert read_labels(tmp_path) == {"train": expected("leaves/")}


def test_a_split_may_lack_the_column_of_a_class(tmp_path):
    images_in(tmp_path, "train", "valid")
    write(tmp_path / "train/_classes.csv", FORMS["one-hot"])
    write(tmp_path / "valid/_classes.csv", table("image_id,bee", "{f},1"))
    assert read_labels(tmp_path)["val"] == expected("valid/", classes=["bee"] * 12)


def workbook(**sheets):
    """The fewest parts that make an .xlsx file, from CSV text."""
    relation = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def cell(value):
        if value.isdecimal():
            return f"<c><v>{int(value)}</v></c>"
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>'

    def relations(kind, targets):
        each = (f'<Relationship Id="{t}" Type="{relation}/{kind}" Target="{t}"/>' for t in targets)
        return f"<Relationships>{''.join(each)}</Relationships>"

    listed = "".join(f'<sheet name="{name}" r:id="{name}.xml"/>' for name in sheets)
    with zipfile.ZipFile(contents := io.BytesIO(), "w") as file:
        file.writestr("_rels/.rels", relations("officeDocument", ["xl/workbook.xml"]))
        book = f'<workbook xmlns:r="{relation}"><sheets>{listed}</sheets></workbook>'
        file.writestr("xl/workbook.xml", book)
        parts = [f"{name}.xml" for name in sheets]
        file.writestr("xl/_rels/workbook.xml.rels", relations("worksheet", parts))
        for part, text in zip(parts, sheets.values(), strict=True):
            rows = (f"<row>{''.join(map(cell, row.split(',')))}</row>" for row in text.split())
            file.writestr(
                f"xl/{part}", f"<worksheet><sheetData>{''.join(rows)}</sheetData></worksheet>"
            )
    return contents.getvalue()


PAIRS = list(zip(NAMES, CLASSES, strict=True))
IN_CLASSES = [f"{c}/{f}" for f, c in PAIRS]
DOCUMENTS = {
    "names.xlsx": workbook(notes="by,me", labels=PLAIN),
    "numbers.xlsx": workbook(labels=FORMS["zeros lost"]),
    "object.json": json.dumps(dict(PAIRS), indent=1),
    "objects.json": json.dumps({f: {"width": 8, "label": c} for f, c in PAIRS}),
    "pairs.json": json.dumps({"labels": PAIRS}),
    "records.json": json.dumps({"version": 1, "all": [{"image": f, "label": c} for f, c in PAIRS]}),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_workbooks_and_json_objects_are_tables_too(tmp_path, name):
    images_in(tmp_path, "flat/images")
    touch(tmp_path / "sorted", [f"{('day', 'night')[n % 2]}/{f}" for n, f in enumerate(NAMES)])
    for folder in ("flat", "sorted"):
        write(tmp_path / folder / name, DOCUMENTS[name])
        write(tmp_path / folder / f"~${name}", "Excel's lock")
    assert read_labels(tmp_path / "flat") == {"train": expected("images/")}
    with pytest.raises(s4ext.S4Error, match=f"day and night, or .* in .*{name}"):
        read_labels(tmp_path / "sorted")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.xlsx", workbook(train=PLAIN, test=PLAIN), "the sheets train and test"),
        ("a.xlsx", b"PK", "could hold labels, and cannot be read"),
        ("a.csv", FORMS["one-hot"].replace("0,0,1", "0,0,0"), "line 4 has 0 for every class"),
    ],
    ids=["two sheets", "damaged", "a class with no column"],
)
def test_labels_are_not_passed_over_in_silence(tmp_path, name, contents, message):
    images_in(tmp_path, "images")
    write(tmp_path / name, contents)
    with pytest.raises(s4ext.S4Error, match=message):
        read_labels(tmp_path)


LAST = range(9, 12)


@pytest.mark.parametrize(
    "files",
    [
        {
            "meta/train.txt": table("", "{c}/{n:03}", range(9)),
            "meta/test.txt": table("", "{c}/{n:03}", LAST),
        },
        {"test.csv": table("file", "{f}", LAST)},
        {"test.csv": table("file,label", "{f},{c}", LAST)},
        {"a.csv": table("file,split", "{f},train", range(9)) + table("", "{f},test", LAST)},
        {
            "a.csv": table("file,label,is_training", "{f},{c},1", range(9))
            + table("", "{f},{c},0", LAST)
        },
        {"a.csv": table("file,label,test", "{f},{c},0", range(9)) + table("", "{f},{c},1", LAST)},
    ],
)
def test_lists_give_class_folders_their_splits(tmp_path, files):
    touch(tmp_path / "images", IN_CLASSES)
    for name, text in files.items():
        write(tmp_path / name, text)
    truth = [(f"images/{path}", c) for path, c in zip(IN_CLASSES, CLASSES, strict=True)]
    assert read_labels(tmp_path) == {"train": dict(truth[:9]), "test": dict(truth[9:])}


@pytest.mark.parametrize(
    "files",
    [
        {"info.csv": table("file,format", "{f},JPEG")},
        {"info.xlsx": workbook(all=PLAIN)},
        {"counts.json": json.dumps({n: n % 2 for n in range(12)})},
        {"test.txt": table("", "{n}", LAST)},
        {"train1.txt": table("", "{f}", LAST), "test2.txt": table("", "{f}", LAST)},
    ],
)
def test_other_files_leave_class_folders_as_they_are(tmp_path, files):
    touch(tmp_path, IN_CLASSES)
    for name, text in files.items():
        write(tmp_path / name, text)
    assert read_labels(tmp_path) == {"train": dict(zip(IN_CLASSES, CLASSES, strict=True))}


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (["all/ant/1.jpg", "all/bee/1.jpg"], "a copy of the data"),
        (["Unlabeled/1.jpg"], "without labels"),
    ],
)
def test_a_folder_that_may_be_no_class_is_refused(tmp_path, others, message):
    touch(tmp_path, IN_CLASSES + others)
    with pytest.raises(s4ext.S4Error, match=message):
        read_labels(tmp_path)


def test_a_column_of_rare_classes_does_not_lose_to_one_that_repeats_more(tmp_path):
    rows = [f"{i}.png,{'abcdefghi'[i % 9]}-terrier,{'fm'[i % 2]}" for i in range(12)]
    touch(tmp_path, [f"images/{i}.png" for i in range(12)])
    (tmp_path / "dogs.csv").write_text("\n".join(["file,breed,sex", *rows]))
    with pytest.raises(s4ext.S4Error, match="breed or sex"):
        read_labels(tmp_path)
