//! Shows the library's progress on standard error.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use indicatif::{MultiProgress, ProgressBar};
use libmir::{FileStage, Progress};

use crate::terminal::{note, progress_bar};

const BYTES: &str = "{decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}";
/// The name of the bar that is no file's.
const WEIGHTS: &str = "";

#[derive(Default)]
pub struct Display {
    screen: MultiProgress,
    /// By the name of their file.
    bars: Mutex<HashMap<String, ProgressBar>>,
}

impl Display {
    pub fn show(&self, progress: Progress) {
        match progress {
            Progress::Note(text) => self.screen.suspend(|| note(text)),
            Progress::Weights { done, total } if done < total => {
                self.bar(WEIGHTS, "loading weights".into(), "{percent}%").update(|state| {
                    state.set_len(total);
                    state.set_pos(done);
                });
            }
            Progress::Weights { .. } => self.end(WEIGHTS),
            Progress::File { name, stage } => self.show_file(name, stage),
            _ => {}
        }
    }

    fn show_file(&self, name: &str, stage: FileStage) {
        let (message, done, total) = match stage {
            FileStage::Waiting => (format!("another process is fetching {name}"), None, None),
            FileStage::Retrying { cause } => (format!("retrying {name}: {cause}"), None, None),
            FileStage::Downloading { done, total } => {
                (format!("fetching {name}"), Some(done), total)
            }
            FileStage::Checking { done, total } => {
                (format!("checking {name}"), Some(done), Some(total))
            }
            _ => return self.end(name),
        };
        let bar = self.bar(name, message, BYTES);
        total.inspect(|&total| bar.set_length(total));
        done.inspect(|&done| bar.set_position(done));
    }

    fn bar(&self, name: &str, message: String, detail: &str) -> ProgressBar {
        let mut bars = self.bars.lock().unwrap_or_else(PoisonError::into_inner);
        let new = || self.screen.add(progress_bar("", detail));
        let bar = bars.entry(name.into()).or_insert_with(new);
        bar.set_message(message);
        bar.clone()
    }

    fn end(&self, name: &str) {
        self.bars.lock().unwrap_or_else(PoisonError::into_inner).remove(name);
    }
}
