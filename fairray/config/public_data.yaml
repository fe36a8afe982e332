# Each part lists where it may lie, the likeliest first. A folder or a pattern names files that it must hold.
ham10000:
  title: HAM10000
  source: https://doi.org/10.7910/DVN/DBW86T (Harvard Dataverse)
  licence: CC BY-NC 4.0, for non-commercial use only
  parts:
    table: {HAM10000_metadata.csv, HAM10000_metadata, HAM10000_metadata.tab, HAM10000_metadata.txt}
    images:
      HAM10000_images_part_{1,2}.zip: [HAM10000_images_part_1.zip, HAM10000_images_part_2.zip]
      HAM10000_images_part_{1,2}: [HAM10000_images_part_1/*, HAM10000_images_part_2/*]
      images.tar:
      .: [ISIC_002*.jpg]
fairface:
  title: FairFace
  source: https://github.com/joojs/fairface (the images with padding 0.25, and the training labels)
  licence: CC BY 4.0
  parts:
    table: {fairface_label_train.csv}
    images: {fairface-img-margin025-trainval.zip, images.tar, .: [train/*.jpg]}
odir5k:
  title: ODIR-5K
  source: https://www.kaggle.com/datasets/andrewmvd/ocular-disease-recognition-odir5k (unpack it), an edition of
    https://odir2019.grand-challenge.org
  licence: none is stated, so no right to pass it on or to use it commercially is granted
  parts:
    table: {full_df.csv}
    images: {.: [preprocessed_images/*.jpg], images.tar}
fairvlmed:
  title: Harvard-FairVLMed
  source: https://huggingface.co/datasets/harvardairobotics/FairVLMed
  licence: CC BY-NC-ND 4.0, for non-commercial research only, and never for patient care
  parts:
    folder: {.: ["[Tt]raining/"], ./: [ReadMe/data_summary.csv, Dataset/*]}
chexpert:
  title: CheXpert
  source: https://aimi.stanford.edu/datasets/chexpert-chest-x-rays (you must register; unpack batch 1)
  licence: Stanford's research use agreement, for non-commercial research only
  parts:
    table: {train.csv}
mimic-cxr:
  title: MIMIC-CXR
  source: https://physionet.org/content/mimic-cxr-jpg/, and there also mimic-cxr and mimiciv
  licence: PhysioNet's credentialed access, with a data use agreement for each of the three
  parts:
    table: {mimic-cxr-2.0.0-metadata.csv.gz}
    split: {mimic-cxr-2.0.0-split.csv.gz}
    labels: {mimic-cxr-2.0.0-chexpert.csv.gz}
    reports: {mimic-cxr-reports.zip}
    patients: {hosp/patients.csv.gz}
    admissions: {hosp/admissions.csv.gz}
chestxray14:
  title: ChestX-ray14
  source: https://nihcc.app.box.com/v/ChestXray-NIHCC
  licence: open to all, with credit to the NIH Clinical Center and to Wang et al., CVPR 2017
  parts:
    table: {Data_Entry_2017.csv, Data_Entry_2017_v2020.csv}
    images: {images*: [images*/*]}
