//! Reads and writes the backup file, which is lines of JSON in gzip. Gzip's checksum reveals a damaged or truncated
//! file.

use std::io::{self, BufRead, BufReader, Read, Write};

use chrono::{DateTime, Utc};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::BackupObjects;
use crate::history::{Dump, Piece};
use towpath_core::problem::{Problem, Result};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Header {
    format: u32,
    pub release: String,
    pub taken: DateTime<Utc>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Line {
    TowpathBackup(Header),
    History(Piece),
    /// The cluster's UID. The cluster's objects follow this line.
    Cluster(String),
    Object(Value),
}

/// Builds a backup in memory. It holds only the compressed bytes, so that it fits beside a server in its Pod.
pub struct Writer {
    encoder: GzEncoder<Vec<u8>>,
    outcome: io::Result<()>,
}

impl Writer {
    pub fn start() -> Self {
        let mut writer = Self { encoder: GzEncoder::new(Vec::new(), Compression::fast()), outcome: Ok(()) };
        let release = env!("CARGO_PKG_VERSION").to_owned();
        writer.add(&Line::TowpathBackup(Header { format: FORMAT, release, taken: Utc::now() }));
        writer
    }

    fn add(&mut self, line: &Line) {
        if self.outcome.is_ok() {
            let text = serde_json::to_string(line).map_err(io::Error::from);
            self.outcome = text.and_then(|text| writeln!(self.encoder, "{text}"));
        }
    }

    pub fn history(&mut self, piece: Piece) {
        self.add(&Line::History(piece));
    }

    pub fn cluster(&mut self, backup: BackupObjects) {
        self.add(&Line::Cluster(backup.cluster.clone()));
        for object in backup.objects.into_values() {
            self.add(&Line::Object(object));
        }
    }

    pub fn finish(self) -> io::Result<Vec<u8>> {
        self.outcome.and_then(|()| self.encoder.finish())
    }
}

pub struct Contents {
    pub header: Header,
    pub history: Option<Dump>,
    pub cluster: Option<BackupObjects>,
}

impl Contents {
    /// Reads a backup. No error quotes the file, because it holds secrets.
    pub fn read(source: impl Read) -> Result<Self> {
        let mut lines =
            BufReader::new(GzDecoder::new(source)).lines().map(|line| serde_json::from_str(&line.ok()?).ok());
        let Some(Some(Line::TowpathBackup(header))) = lines.next() else {
            return Err(Problem::new("it is not a backup").hint("name a file that `towpath backup` wrote"));
        };
        if header.format > FORMAT {
            return Err(Problem::new(format!("it is in the format of Towpath {}", header.release))
                .hint("restore it with that release, or a later one"));
        }
        let mut contents = Self { header, history: None, cluster: None };
        for line in lines {
            let added = line.and_then(|line| contents.add(line));
            added.ok_or_else(|| Problem::new("it is damaged or cut short").hint("use another backup"))?;
        }
        Ok(contents)
    }

    /// Returns `None` for a line that cannot come at this point of a backup.
    fn add(&mut self, line: Line) -> Option<()> {
        match line {
            Line::TowpathBackup(_) => return None,
            Line::History(piece) => self.history.get_or_insert_default().add(piece)?,
            Line::Cluster(cluster) => self.cluster = Some(BackupObjects { cluster, ..BackupObjects::default() }),
            Line::Object(object) => self.cluster.as_mut()?.add(object),
        }
        Some(())
    }
}
