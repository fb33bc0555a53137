"""Text encodings, and files that change while they are read."""

import gzip
import os
from itertools import cycle, islice

import pytest
from support.files import HEADER, build_csv, list_demonstrations

from shotcaller import ShotcallerError
from shotcaller.config.files import format_config, load_settings
from shotcaller.config.settings import Settings
from shotcaller.data.formats import streams
from shotcaller.data.readers import read_records

SENTENCES = [
    ("cp1252", "Why the £1 fee?|I sent 5£ twice|Refund my £ 20|Is £3.50 right?|A fee (£2) appeared"),
    (
        "cp1250",
        "Zapomniałem hasła|Gdzie jest moja przesyłka?|Proszę o zwrot pieniędzy|Błąd płatności|Usuń konto Ł. Nowaka",
    ),
    ("cp1250", "Zapomněl jsem heslo|Kde je můj balík?|Chci vrátit peníze|Platba neprošla|Zrušte mi účet"),
    ("cp1254", "Şifremi unuttum|Kargom nerede kaldı?|İade istiyorum|Ödeme başarısız oldu|Hesabımı değiştir"),  # noqa: RUF001
    ("cp1252", "J'ai oublié mon code|Où est mon colis ?|Ça coûte 5 €|Paiement refusé|Größe ändern"),
    ("cp1251", "Я забыл пароль|Где моя посылка?|Верните деньги|Платёж не прошёл|Удалите мой профиль"),
    ("cp932", "パスワードを忘れました|荷物はどこですか|返金してください|①支払いに失敗しました|退会したいです"),
    ("gbk", "我忘记了密码|我的包裹在哪里|请给我退款|支付失败了|请删除我的账户"),
    ("cp949", "비밀번호를 잊었어요|택배가 어디 있나요|환불해 주세요|결제에 실패했어요|똠방각하 계정"),
]


def build_rows(sentences, row_count=5):
    texts = islice(cycle(sentences.split("|")), row_count)
    return [(f"{text} {index}", "label") for index, text in enumerate(texts)]


def encode_csv(rows, encoding):
    return build_csv([HEADER, *rows]).decode().encode(encoding)


@pytest.mark.parametrize("row_count", [5, 50])
@pytest.mark.parametrize(("encoding", "sentences"), SENTENCES, ids=range(len(SENTENCES)))
def test_a_windows_code_page_is_detected_and_named_once(read_file, caplog, encoding, sentences, row_count):
    rows = build_rows(sentences, row_count)
    assert list_demonstrations(read_file("pool.csv", encode_csv(rows, encoding))) == rows
    (notice,) = caplog.messages
    assert "pool.csv is not UTF-8, and is read as " in notice
    assert ("gb18030" if encoding == "gbk" else encoding[2:]) in notice


@pytest.mark.parametrize("setting", [None, "cp1250"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_is_never_read_as_a_code_page(read_file, caplog, encoding, setting):
    rows = [row for _, sentences in SENTENCES for row in build_rows(sentences)]
    assert list_demonstrations(read_file("pool.csv", encode_csv(rows, encoding), encoding=setting)) == rows
    assert not caplog.messages


def test_a_sample_that_ends_inside_a_character_is_still_utf8(read_file):
    for padding in ("", "a", "aa"):
        rows = [(padding + "中" * 20_000, "label")]
        assert list_demonstrations(read_file("pool.csv", encode_csv(rows, "utf-8"))) == rows


def test_one_invalid_byte_in_utf8_is_an_error_with_its_line(read_file):
    content = encode_csv(build_rows(SENTENCES[0][1]), "utf-8") + b"caf\xe9,label"
    with pytest.raises(ShotcallerError, match="line 7 is not text in utf-8"):
        read_file("pool.csv", content)


def test_the_setting_overrides_detection(read_file, caplog):
    rows = [("It\u2019s a café", "label")]
    content = gzip.compress(encode_csv(rows, "mac_roman"))
    assert list_demonstrations(read_file("pool.csv.gz", content, encoding="mac_roman")) == rows
    assert not caplog.messages
    with pytest.raises(ShotcallerError, match="line 2 is not text in utf-8"):
        read_file("pool.csv.gz", content, encoding="utf-8")


@pytest.mark.parametrize("encoding", ["cp9999", "base64", ""])
def test_an_unknown_encoding_is_rejected(encoding):
    with pytest.raises(ShotcallerError, match="must name a text encoding"):
        Settings(encoding=encoding)


def test_a_config_keeps_the_encoding_and_a_run_does_not_depend_on_it(tmp_path):
    settings = Settings(encoding="cp1250")
    (tmp_path / "config.yaml").write_text(format_config(settings, {"select": "bm25"}))
    assert load_settings({}, tmp_path / "config.yaml").encoding == "cp1250"
    assert settings.get_stage_settings("selection") == Settings().get_stage_settings("selection")


def build_version(label):
    return build_csv([HEADER, *(("café" if index == 5000 else index, label) for index in range(10_000))])


@pytest.fixture
def partly_read_file(tmp_path, monkeypatch):
    """The path of a file, and an iterator that has read its first record."""
    monkeypatch.setattr(streams, "READ_BUFFER_BYTES", 1024)
    path = tmp_path / "pool.csv"
    path.write_bytes(build_version("old"))
    os.utime(path, (0, 0))
    records = read_records(path)
    next(records)
    return path, records


def test_a_file_that_is_replaced_by_a_rename_is_read_in_one_version(partly_read_file):
    path, records = partly_read_file
    path.with_name("new.csv").write_bytes(build_version("new"))
    path.with_name("new.csv").replace(path)
    assert [record["output"] for record in records] == ["old"] * 9999


def test_a_file_that_is_overwritten_in_place_is_an_error(partly_read_file):
    path, records = partly_read_file
    path.write_bytes(build_version("new"))
    with pytest.raises(ShotcallerError, match="changed while it was being read"):
        list(records)
