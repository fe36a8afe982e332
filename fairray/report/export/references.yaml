# The works that an export may cite, by how its text cites each.
Collins et al., 2024: "Collins GS, Moons KGM, Dhiman P, et al. TRIPOD+AI statement: updated guidance for reporting clinical prediction models that use regression or machine learning methods. BMJ. 2024;385:e078378. doi:10.1136/bmj-2023-078378"
Feydy et al., 2019: "Feydy J, Séjourné T, Vialard FX, et al. Interpolating between optimal transport and MMD using Sinkhorn divergences. International Conference on Artificial Intelligence and Statistics. 2019:2681-2690."
Hardt et al., 2016: "Hardt M, Price E, Srebro N. Equality of opportunity in supervised learning. Advances in Neural Information Processing Systems. 2016;29:3315-3323."
Luo et al., 2024: "Luo Y, Shi M, Khan MO, et al. FairCLIP: harnessing fairness in vision-language learning. IEEE/CVF Conference on Computer Vision and Pattern Recognition. 2024:12289-12301."
Platt, 1999: "Platt J. Probabilistic outputs for support vector machines and comparisons to regularized likelihood methods. In: Advances in Large Margin Classifiers. 1999:61-74."
Radford et al., 2021: "Radford A, Kim JW, Hallacy C, et al. Learning transferable visual models from natural language supervision. International Conference on Machine Learning. 2021;PMLR 139:8748-8763."
Tejani et al., 2024: "Tejani AS, et al. Checklist for Artificial Intelligence in Medical Imaging (CLAIM): 2024 update. Radiology: Artificial Intelligence. 2024;6(4):e240300. doi:10.1148/ryai.240300"
Zhai et al., 2023: "Zhai X, Mustafa B, Kolesnikov A, Beyer L. Sigmoid loss for language image pre-training. IEEE/CVF International Conference on Computer Vision. 2023. arXiv:2303.15343"
