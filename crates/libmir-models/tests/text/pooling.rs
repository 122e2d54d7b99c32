//! The files of embedding models.

use libmir_models::text::TextModel;
use serde_json::{Value, json};

use crate::support::{Folder, open};

fn model(stages: &[&str], pooling: Value) -> TextModel {
    let module = |kind| json!({"path": format!("1_{kind}"), "type": format!("sentence_transformers.models.{kind}")});
    let folder =
        Folder::new("byte-level").with("modules.json", Value::from_iter(stages.iter().map(module)));
    folder.with("1_Pooling/config.json", pooling).open()
}

#[test]
fn each_mode_pools_rows_that_come_in_parts() {
    let embed = |model: TextModel, dimensions| {
        let mut pooler = model.pooling().unwrap().pooler(2);
        pooler.add(&[1.0, -8.0]);
        pooler.add(&[5.0, -2.0, 11.0, -2.0, 3.0, -4.0]);
        pooler.finish(dimensions)
    };
    let modes = json!({"pooling_mode": ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]});
    let expected = [1.0, -8.0, 11.0, -2.0, 5.0, -4.0, 10.0, -8.0, 5.6, -3.4, 3.0, -4.0];
    assert_eq!(embed(model(&["Transformer", "Pooling"], modes), None), expected);

    let last = json!({"pooling_mode_mean_tokens": false, "pooling_mode_lasttoken": true});
    let normalized = model(&["Transformer", "Pooling", "Normalize"], last);
    assert_eq!(
        [None, Some(1)].map(|cut| embed(normalized.clone(), cut)),
        [vec![0.6, -0.8], vec![1.0]]
    );
}

#[test]
fn what_cannot_be_pooled_is_named() {
    let error = |model: TextModel| model.pooling().unwrap_err().to_string();
    assert!(error(open("byte-level")).contains("no modules.json"));
    assert!(error(model(&["Transformer", "Pooling", "Dense"], json!({}))).contains("Dense"));
    assert!(
        error(model(&["Transformer", "Pooling"], json!({"pooling_mode": "median"})))
            .contains("no known mode")
    );
}
