import hashlib
import io
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mtlspeech.corpora.download import ARCHIVES
from mtlspeech.corpora.readers.timit import TimitReader
from tests.helpers import run_command, write_text


def build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def serve_archive(monkeypatch):
    """Redirect an archive to a local server that sends the first `sent_bytes` of `content`."""
    response = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(response["status"])
            self.send_header("Content-Length", str(len(response["content"])))
            self.end_headers()
            self.wfile.write(response["content"][: response["sent_bytes"]])

        def log_message(self, *arguments):
            pass

    def serve_archive(name, content, checksum=None, sent_bytes=None, status=200):
        response.update(content=content, sent_bytes=sent_bytes, status=status)
        url = f"http://127.0.0.1:{server.server_port}/a.zip"
        monkeypatch.setitem(ARCHIVES, name, replace(ARCHIVES[name], url=url, checksum=checksum))
        return url

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield serve_archive
        server.shutdown()


def list_relative_paths(directory):
    return sorted(
        str(path.relative_to(directory)) for path in directory.rglob("[!.]*") if path.is_file()
    )


def test_archive_is_verified_extracted_and_downloaded_once(serve_archive, tiny_timit, tmp_path):
    files = {f"timit/{p.relative_to(tiny_timit)}": p.read_bytes() for p in tiny_timit.rglob("S*.*")}
    content = build_zip(files)
    serve_archive("timit-sample", content, f"sha256:{hashlib.sha256(content).hexdigest()}")
    result = run_command("download", "timit-sample", tmp_path)
    assert result.status == 0
    assert "CC BY-NC-SA" in result.out
    assert "Garofolo" in result.out
    for root in (tmp_path, tmp_path / "timit-sample"):
        assert len(TimitReader(root=root).read().utterances) == 32

    serve_archive("timit-sample", b"", status=500)
    assert "Already in" in run_command("download", "timit-sample", tmp_path).out


def test_url_selects_a_mirror_and_nested_archives_are_extracted(serve_archive, tmp_path):
    url = serve_archive(
        "hillenbrand", build_zip({"men.zip": build_zip({"m01ae.wav": "a"}), "readme.txt": "b"})
    )
    ARCHIVES["hillenbrand"] = replace(ARCHIVES["hillenbrand"], url=url + "/moved")
    assert run_command("download", "hillenbrand", tmp_path, "--url", url).status == 0
    assert list_relative_paths(tmp_path / "hillenbrand") == [
        "MTLSPEECH_CREDIT.txt",
        "men/m01ae.wav",
        "readme.txt",
    ]


VALID_ZIP = build_zip({"wav/a.wav": "a" * 5000})


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"content": VALID_ZIP, "sent_bytes": 1000}, "the download was interrupted"),
        ({"content": VALID_ZIP, "checksum": "md5:" + "0" * 32}, "the md5 checksum is"),
        ({"content": b"", "status": 404}, "the server returned 404"),
        ({"content": b"<html>Sign in</html>"}, "not a valid zip archive"),
        ({"content": VALID_ZIP.replace(b"aaaa", b"aaab", 1)}, "not a valid zip archive"),
        ({"content": build_zip({"../../out.txt": "a"})}, "outside the output directory"),
        (
            {"content": build_zip({"in.zip": build_zip({"../../../out.txt": "a"})})},
            "outside the output directory",
        ),
    ],
)
def test_failed_download_leaves_no_files_and_can_be_retried(
    serve_archive, tmp_path, response, cause
):
    serve_archive("emodb", **response)
    result = run_command("download", "emodb", tmp_path / "data")
    assert result.status == 1
    assert cause in result.err
    assert not list_relative_paths(tmp_path)
    assert not (tmp_path / "data/emodb").exists()
    serve_archive("emodb", VALID_ZIP)
    assert run_command("download", "emodb", tmp_path / "data").status == 0


def test_existing_directory_is_not_overwritten(serve_archive, tmp_path):
    serve_archive("emodb", VALID_ZIP)
    write_text(tmp_path / "emodb/notes.txt", "mine")
    assert "emodb: already exists" in run_command("download", "emodb", tmp_path).err
    assert list_relative_paths(tmp_path) == ["emodb/notes.txt"]
