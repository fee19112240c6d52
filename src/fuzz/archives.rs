//! Uploaded ZIPs, packed charts, and the archives that carry files to a controller.

use std::io::{Cursor, Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::Target;
use towpath_config::SourceFile;
use towpath_config::packing;
use towpath_delivery::authoring::Bundle;
use towpath_git::Blob;
use towpath_render::ChartFeatures;

const WORDS: &[&str] =
    &["../", "/", "./", "\\", ".git/", "S", "L", "x", "2", "77777777777", "PK\x05\x06", "PK\x06\x06"];

#[track_caller]
fn assert_stays_inside(path: &str) {
    assert!(path.split('/').all(|name| !matches!(name, "" | "..")), "{path}");
}

pub fn zips() -> Target {
    let zip = |method, is_large| {
        let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
        let options = SimpleFileOptions::default().compression_method(method).large_file(is_large);
        for name in ["a/.keptn/services/web/manifests/a.yaml", "a/.keptn/services/web/metadata.yaml", "a/.keptn/b"] {
            writer.start_file(name, options).unwrap();
            writer.write_all(&b"kind: a\n".repeat(4)).unwrap();
        }
        writer.add_symlink("a/link", "../b", options).unwrap();
        writer.finish().unwrap().into_inner()
    };
    Target::new(&[zip(CompressionMethod::Stored, false), zip(CompressionMethod::Deflated, true)], WORDS, |bytes| {
        let Ok(bundle) = Bundle::of_zip(bytes, "web") else { return };
        let again = ZipArchive::new(Cursor::new(bundle.to_zip("web").unwrap())).unwrap();
        (0..again.len()).for_each(|index| {
            assert_stays_inside(&String::from_utf8_lossy(again.clone().by_index(index).unwrap().name_raw()));
        });
    })
}

/// The tar is what changes, and its checksums are mended, since a mutation would otherwise get no further than those.
pub fn tars() -> Target {
    let file = |path: &str, bytes: &[u8]| SourceFile { path: path.to_owned(), blob: Blob::new(bytes) };
    let inner = packing::pack(&[file("b/templates/a.yaml", b"{{ lookup }}")]).unwrap();
    let schema = br##"{"$id": "https://example.com", "a": {"$ref": "#/b"}}"##;
    let trees = [
        vec![file("a/charts/b.tgz", &inner), file("a/values.schema.json", schema)],
        vec![file(&"long/a".repeat(30), b"{{")],
    ];
    let seeds = trees.map(|files| {
        let mut tar = Vec::new();
        GzDecoder::new(&*packing::pack(&files).unwrap()).read_to_end(&mut tar).unwrap();
        tar.truncate(tar.len() - 1024);
        tar
    });
    Target::new(&seeds, WORDS, move |tar| {
        let mut packer = GzEncoder::new(Vec::new(), Compression::none());
        for block in tar.chunks(512) {
            let mut header = tar::Header::new_old();
            header.as_mut_bytes()[..block.len()].copy_from_slice(block);
            if block.windows(5).any(|word| word == b"ustar") {
                header.set_cksum();
            }
            packer.write_all(header.as_bytes()).unwrap();
        }
        let packed = packer.finish().unwrap();
        packing::unpack(&packed).iter().flatten().for_each(|file| assert_stays_inside(&file.path));
        let _ = ChartFeatures::of(&[file("chart.tgz", &packed)], "");
    })
}
