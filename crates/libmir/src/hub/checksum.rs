//! The Hub's etag of a file is a hash of its content.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use aws_lc_rs::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::names::is_hex;

const CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Checksum<'a> {
    algorithm: &'static Algorithm,
    hex: &'a str,
}

impl<'a> Checksum<'a> {
    /// A large file has its SHA-256, and a small one its object id in git. A mirror may have etags
    /// of its own, which say nothing of the content.
    pub fn of_etag(etag: &'a str) -> Option<Self> {
        let mut algorithms = [&SHA256, &SHA1_FOR_LEGACY_USE_ONLY].into_iter();
        let algorithm = algorithms.find(|algorithm| is_hex(etag, 2 * algorithm.output_len()))?;
        Some(Self { algorithm, hex: etag })
    }

    /// Reads the whole file. `progress` is told the bytes read, and their total.
    pub fn matches(self, path: &Path, progress: impl Fn(u64, u64)) -> io::Result<bool> {
        let mut file = File::open(path)?;
        let (total, mut hash) = (file.metadata()?.len(), Context::new(self.algorithm));
        if self.algorithm != &SHA256 {
            hash.update(format!("blob {total}\0").as_bytes());
        }
        let (mut chunk, mut done) = (vec![0; CHUNK_BYTES], 0);
        while let count @ 1.. = file.read(&mut chunk)? {
            hash.update(&chunk[..count]);
            done += count as u64;
            progress(done, total);
        }
        let hex: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(hex == self.hex)
    }
}
