use std::{
    fs,
    path::{Path, PathBuf},
};

use libmir_models::{Checkpoint, DecoderSpec, Matrix, Result};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;
use tempfile::TempDir;

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const CONFIG: &str = "config.json";

pub fn fixture(name: &str) -> PathBuf {
    Path::new("../../fixtures/models").join(name)
}

/// The folder of each fixture that has a config, which a GGUF model has not.
pub fn configured_fixtures() -> impl Iterator<Item = PathBuf> {
    let folders = fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().path());
    folders.filter(|folder| folder.join(CONFIG).exists())
}

/// A model's folder that a test may change.
pub struct Folder(TempDir);

/// A tensor in memory.
#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Folder {
    pub fn copy_of(name: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path(file.file_name())).unwrap();
        }
        folder
    }

    /// A folder with a configuration and a weight file without tensors.
    pub fn with_config(config: &Value) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        let no_tensors: [(&str, TensorView); 0] = [];
        fs::write(folder.path(CONFIG), config.to_string()).unwrap();
        fs::write(folder.path(WEIGHTS), safetensors::serialize(no_tensors, None).unwrap()).unwrap();
        folder
    }

    pub fn path(&self, file: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(&self.0)
    }

    /// The message with which the folder is refused.
    pub fn refusal(&self) -> String {
        self.open().unwrap_err().to_string()
    }

    pub fn edit(self, file: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Self {
        fs::write(self.path(file), edit(fs::read(self.path(file)).unwrap())).unwrap();
        self
    }

    pub fn edit_json(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        self.edit(file, |bytes| {
            let mut json = serde_json::from_slice(&bytes).unwrap();
            edit(&mut json);
            json.to_string().into_bytes()
        })
    }

    pub fn edit_tensors(self, edit: impl FnOnce(&mut Vec<Tensor>)) -> Self {
        self.edit(WEIGHTS, |bytes| {
            let stored = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
            let mut tensors = stored
                .map(|(name, view)| Tensor {
                    name,
                    dtype: view.dtype(),
                    shape: view.shape().into(),
                    bytes: view.data().into(),
                })
                .collect();
            edit(&mut tensors);
            let views = tensors.iter().map(|tensor| {
                (
                    &tensor.name,
                    TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap(),
                )
            });
            safetensors::serialize(views, None).unwrap()
        })
    }

    pub fn edit_tensor(self, name: &str, edit: impl FnOnce(&mut Tensor)) -> Self {
        self.edit_tensors(|tensors| {
            edit(tensors.iter_mut().find(|tensor| tensor.name == name).unwrap())
        })
    }

    pub fn without_tensor(self, name: &str) -> Self {
        self.edit_tensors(|tensors| tensors.retain(|tensor| tensor.name != name))
    }
}

/// A checkpoint with random weights, from a config alone.
pub fn random(config: &Value, seed: u64) -> Result<Checkpoint> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(CONFIG), config.to_string()).unwrap();
    Checkpoint::random(folder, seed)
}

/// The decoder of a family's defaults, changed by `settings`.
pub fn spec(model_type: &str, mut settings: Value) -> Result<DecoderSpec> {
    settings["model_type"] = model_type.into();
    Ok(random(&settings, 0)?.spec().clone())
}

pub fn values(matrix: Matrix) -> Vec<f32> {
    let mut values = vec![f32::NAN; matrix.rows() * matrix.columns()];
    matrix.read_f32(0..matrix.rows(), 0..matrix.columns(), &mut values).unwrap();
    values
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}
