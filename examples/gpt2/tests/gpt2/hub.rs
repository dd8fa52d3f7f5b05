//! Downloads, from a server of the test's own.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use tempfile::TempDir;

use crate::tiny::Tiny;
use crate::{fails, generate, gpt2};

/// A mirror names a file's commit only in answer to HEAD.
fn answer(mut client: TcpStream, folder: &Path, is_mirror: bool) {
    let lines = BufReader::new(&client).lines().map(Result::unwrap);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let (is_head, path) = (request[0].starts_with("HEAD"), request[0].split(' ').nth(1).unwrap());
    let Some(name) = path.strip_prefix("/test/tiny/resolve/main/") else {
        return client.write_all(b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n").unwrap();
    };
    let file = fs::read(folder.join(name)).unwrap();
    let (mut head, mut body) = ("HTTP/1.1 200 OK".to_owned(), &file[..]);
    if request.iter().any(|line| line.eq_ignore_ascii_case("range: bytes=0-0")) {
        head = format!("HTTP/1.1 206 Partial Content\r\nContent-Range: bytes 0-0/{}", file.len());
        body = &file[..1];
    }
    if is_head || !is_mirror {
        head += &format!("\r\nETag: \"{}\"\r\nX-Repo-Commit: {:040}", file.len(), 7);
    }
    write!(client, "{head}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())
        .unwrap();
    client.write_all(if is_head { &[] } else { body }).unwrap();
}

#[test]
fn a_name_is_downloaded_once_into_hf_home() {
    let folder = Tiny::new().save();
    let (_, expected) = generate(&mut gpt2(&folder, "a", ""));
    for is_mirror in [false, true] {
        let (server, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), TempDir::new().unwrap());
        let endpoint = format!("http://{}/", server.local_addr().unwrap());
        let files = folder.path().to_owned();
        std::thread::spawn(move || {
            server.incoming().for_each(|client| answer(client.unwrap(), &files, is_mirror));
        });
        let from = |endpoint: &str, name: &str| {
            let mut command = gpt2(name, "a", "");
            command.env_clear().env("HF_HOME", home.path()).env("HF_ENDPOINT", endpoint);
            command
        };
        assert!(generate(&mut from(&endpoint, "test/tiny")).1 == expected);
        assert!(home.path().join("hub/models--test--tiny/refs/main").exists());
        let nothing_there = format!("{endpoint}nothing");
        assert!(generate(&mut from(&nothing_there, "test/tiny")).1 == expected);
        fails(&mut from(&endpoint, "test/other"), &["test/other", "cannot be downloaded", "404"]);
    }
}
