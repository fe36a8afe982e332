name: ham10000-finetune
include: builtin:ham10000
model: {name: google/siglip-base-patch16-224, train_image: 2, train_text: projection}
fairness: {attributes: [age], score: decision, given_label: true, lambda: 0.25, epsilon: 1}
train: {epochs: 3, batch_size: 128, learning_rate: 1e-4, label_loss: 1, precision: bfloat16}
cluster: {workers: 2}
