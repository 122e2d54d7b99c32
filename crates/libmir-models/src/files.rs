//! A model's settings and tensors, before a family has said what they mean.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::config::{Config, vocabulary};
use crate::error::{Error, Result};
use crate::gguf::{self, Conversion};
use crate::spec::sibling_name;
use crate::weights::{Tensor, Tensors, map_tensors, parse_tensors};

/// What the dialects call the values or the codes of a weight.
pub(crate) const WEIGHTS: [&str; 4] = ["weight", "weight_packed", "qweight", "blocks"];

/// What a [`Family`](crate::Family) describes: the contents of a folder, or the same in memory.
#[derive(Clone)]
pub struct ModelFiles {
    pub(crate) config: Config,
    folder: Option<PathBuf>,
    pub(crate) tensors: Tensors,
    /// The ids of a tokenizer that is in no folder.
    tokens: Option<usize>,
}

impl ModelFiles {
    /// Reads a folder's `config.json`, and maps its weights: their files must not change while anything
    /// made from them is alive. A [GGUF file](gguf) gives the settings and tensors of its source.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut files = Self::read(path.as_ref())?;
        if let Some(folder) = &files.folder {
            files.tensors = map_tensors(folder)?;
        }
        Ok(files)
    }

    /// The text of a `config.json`, with no tensors yet.
    pub fn from_config(json: &str) -> Result<Self> {
        Ok(Self::of(Config::parse(json)?))
    }

    /// Adds the tensors of a safetensors file, in the place of any of the same names.
    pub fn with_safetensors(mut self, bytes: Vec<u8>) -> Result<Self> {
        self.tensors.extend(parse_tensors(bytes)?);
        Ok(self)
    }

    /// Adds one tensor, in the place of any of that name. `values` are in row-major order.
    pub fn with_tensor(
        mut self,
        name: impl Into<String>,
        shape: &[usize],
        values: &[f32],
    ) -> Result<Self> {
        let (name, len) = (name.into(), values.len());
        if shape.iter().try_fold(1_usize, |count, &side| count.checked_mul(side)) != Some(len) {
            let reason = format!("has {len} values, which do not fill the shape {shape:?}");
            return Err(Error::Contradiction { name, reason });
        }
        self.tensors.insert(name, Tensor::from_values(shape, values));
        Ok(self)
    }

    /// The settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether a tensor is stored, as it is or quantized. Before a download and for random weights,
    /// none is.
    pub fn has(&self, name: &str) -> bool {
        WEIGHTS.iter().any(|part| self.tensors.contains_key(&sibling_name(name, part)))
    }

    pub(crate) fn settings_of(path: &Path) -> Result<Self> {
        Ok(Self { tensors: Tensors::new(), ..Self::read(path)? })
    }

    /// One more than the highest id of the model's tokenizer, if it has one that can be read.
    pub(crate) fn tokenizer_vocabulary(&self) -> Option<usize> {
        self.tokens.or_else(|| vocabulary::size(self.folder.as_ref()?).ok())
    }

    /// The settings in another of the folder's files.
    pub(crate) fn side_file(&self, file: &'static str) -> Result<Option<Config>> {
        let folder = self.folder.as_ref().filter(|folder| folder.join(file).exists());
        folder.map(|folder| Config::read_file(folder, file)).transpose()
    }

    fn of(config: Config) -> Self {
        Self { config, folder: None, tensors: Tensors::new(), tokens: None }
    }

    /// A folder's settings, or all of a GGUF file.
    fn read(path: &Path) -> Result<Self> {
        let Some(file) = gguf::find(path)? else {
            return Ok(Self { folder: Some(path.into()), ..Self::of(Config::read(path)?) });
        };
        let Conversion { config, tensors, tokens } = Conversion::undo(&file)?;
        Ok(Self { tensors, tokens, ..Self::of(config) })
    }
}

impl fmt::Debug for ModelFiles {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ModelFiles")
            .field("folder", &self.folder)
            .field("tensors", &self.tensors.len())
            .finish_non_exhaustive()
    }
}
