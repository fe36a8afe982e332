# ODIR-5K's own eight labels. They are the patient's, so an image may show a finding's healthy other eye.
data:
  manifest: builtin:odir5k/table
  images: builtin:odir5k/images
  image: "preprocessed_images/{filename}"
  text: null
  subject: ID
  attributes:
    age: {column: Patient Age, bins: [50, 60, 70]}
    sex: Patient Sex
  findings:
    normal: {source: N, positive: normal fundus, negative: abnormal fundus}
    diabetes: {source: D, positive: diabetic retinopathy, negative: normal fundus}
    glaucoma: {source: G, positive: glaucoma, negative: normal fundus}
    cataract: {source: C, positive: cataract, negative: normal fundus}
    macular degeneration: {source: A, positive: age-related macular degeneration, negative: normal fundus}
    hypertension: {source: H, positive: hypertensive retinopathy, negative: normal fundus}
    myopia: {source: M, positive: pathological myopia, negative: normal fundus}
    other: {source: O, positive: [macular epiretinal membrane, drusen], negative: normal fundus}
